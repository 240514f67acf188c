"""Model families: how each one's config.json maps onto the one decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmctl.recipes.errors import InputError

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Config
    """What `transformers` assumes for the keys that config.json leaves out."""
    biased: Callable[[Config], set[str]]
    """Which of the products `qkv`, `out`, `gate_up` and `down` have a bias."""
    window: Callable[[Config, int], int | None] = lambda config, layer: None
    """A layer's sliding window."""
    qk_norm: bool = False
    norms: tuple[tuple[str, str], ...] = (
        ("attention_norm", "input_layernorm"),
        ("mlp_norm", "post_attention_layernorm"),
    )
    """Each of a layer's norms, with its name in a checkpoint."""
    rope: Callable[[Config, int], Config] = lambda config, layer: config
    """The config as it holds for a layer's RoPE."""
    extras: Callable[[Config], dict[str, Any]] = lambda config: {}
    """Further fields of `ModelConfig`."""


def _attention_biases(config: Config) -> set[str]:
    return {"qkv", "out"} if config.get("attention_bias") else set()


def _llama_biases(config: Config) -> set[str]:
    return _attention_biases(config) | ({"gate_up", "down"} if config.get("mlp_bias") else set())


def _qwen_window(config: Config, layer: int) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    kinds = config.get("layer_types")
    slides = kinds[layer] == "sliding_attention" if kinds else layer >= config["max_window_layers"]
    return config["sliding_window"] if slides else None


def _gemma_slides(config: Config, layer: int) -> bool:
    kinds = config.get("layer_types")
    return (
        kinds[layer] == "sliding_attention" if kinds else (layer + 1) % config["sliding_window_pattern"] > 0
    )


def _gemma_rope(config: Config, layer: int) -> Config:
    """Windowed and full layers each have their own, nested by kind or in the older flat keys."""
    slides = _gemma_slides(config, layer)
    nested = (config.get("rope_parameters") or {}).get("sliding_attention" if slides else "full_attention")
    local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None} if slides else {}
    return {**config, **local, "rope_parameters": nested}


def _gemma_extras(config: Config) -> dict[str, Any]:
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.get(key):
            raise InputError(f"{key} is not supported")
    return {
        "norm_offset": 1.0,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "query_gain": (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
    }


_GEMMA = {
    "vocab_size": 262208,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, _llama_biases),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
        biased=lambda config: set(),
        window=lambda config, layer: config["sliding_window"],
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, lambda config: {"qkv"}, _qwen_window),
    "qwen3": Family(
        "Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}, _attention_biases, _qwen_window, qk_norm=True
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA,
        _attention_biases,
        window=lambda config, layer: config["sliding_window"] if _gemma_slides(config, layer) else None,
        qk_norm=True,
        norms=(
            ("attention_norm", "input_layernorm"),
            ("out_norm", "post_attention_layernorm"),
            ("mlp_norm", "pre_feedforward_layernorm"),
            ("down_norm", "post_feedforward_layernorm"),
        ),
        rope=_gemma_rope,
        extras=_gemma_extras,
    ),
}


def family_of(config: Config) -> Family:
    """The family that a config.json describes. Anything else is refused by name."""
    model_type = config.get("model_type")
    family = FAMILIES.get(str(model_type))
    architectures = config.get("architectures") or []
    if family and (not architectures or family.architecture in architectures):
        return family
    supported = ", ".join(known.architecture for known in FAMILIES.values())
    name = architectures[0] if architectures else f"model type {model_type!r}"
    raise InputError(f"{name} is not supported; llmctl runs {supported}")
