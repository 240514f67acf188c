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
