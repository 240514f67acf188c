"""A model's shape, read from its folder without importing torch or transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.cache_specs import CacheSpec, PagedKV
from llmctl.runtime.checkpoint.families import family_of
from llmctl.runtime.checkpoint.rope import Rope
from llmctl.runtime.host.files import read_json


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    ropes: tuple[Rope, ...]
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    biased: frozenset[str]
    qk_norm: bool
    tied_embeddings: bool
    half_dtype: str
    """The 16-bit type that suits the model: `float16` if it was saved so, else `bfloat16`."""
    eos_token_ids: frozenset[int]
    norms: tuple[tuple[str, str], ...]
    gelu: bool
    norm_offset: float = 0.0
    """Added to every norm's stored weights."""
    embedding_scale: float = 1.0
    query_gain: float = 1.0
    """Applied with the queries' norm, on top of the usual `head_dim ** -0.5`."""

    @classmethod
    def from_folder(cls, folder: Path) -> "ModelConfig":
        path = folder / "config.json"
        config, generation = read_json(path), read_json(folder / "generation_config.json", required=False)
        try:
            return cls.from_dict(config, generation)
        except KeyError as error:
            raise InputError(f"{path}: the key {error} is missing") from None
        except (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None
    ) -> "ModelConfig":
        family = family_of(config)
        config = {**family.defaults, **config}

        def size(key: str, default: int | None = None) -> int:
            value = config[key] if default is None else config.get(key) or default
            if type(value) is not int or value < 1:
                raise InputError(f"{key} must be a positive integer, not {value!r}")
            return value

        activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
        if activation not in ("silu", "swish", "gelu_pytorch_tanh"):
            raise InputError(
                f"the activation {activation!r} is not supported, only 'silu' and 'gelu_pytorch_tanh'"
            )
        num_layers, num_heads = size("num_hidden_layers"), size("num_attention_heads")
        num_kv_heads = size("num_key_value_heads", num_heads)
        head_dim = size("head_dim", size("hidden_size") // num_heads)
        if num_heads % num_kv_heads or head_dim % 2:
            raise InputError(
                f"{num_heads} heads of size {head_dim} can't share {num_kv_heads} key-value heads"
            )
        saved_as = config.get("dtype") or config.get("torch_dtype")
        return cls(
            architecture=family.architecture,
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            intermediate_size=size("intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            max_positions=size("max_position_embeddings"),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            ropes=tuple(
                Rope.from_config(family.rope(config, layer), head_dim) for layer in range(num_layers)
            ),
            windows=tuple(family.window(config, layer) for layer in range(num_layers)),
            biased=frozenset(family.biased(config)),
            qk_norm=family.qk_norm,
            tied_embeddings=bool(config.get("tie_word_embeddings", False)),
            half_dtype="float16" if saved_as == "float16" else "bfloat16",
            eos_token_ids=_ids((generation or {}).get("eos_token_id")) or _ids(config.get("eos_token_id")),
            norms=family.norms,
            gelu=activation == "gelu_pytorch_tanh",
            **family.extras(config),
        )

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """What each layer keeps between steps."""
        return tuple(
            PagedKV(self.num_heads, self.num_kv_heads, self.head_dim, size or 0) for size in self.windows
        )

    @property
    def activation_width(self) -> int:
        """The most values that a layer holds at once for one token, to estimate a step's memory."""
        return 4 * (self.intermediate_size + self.hidden_size)

    @property
    def products(self) -> dict[str, tuple[int, dict[str, int]]]:
        """A layer's fused products: the input width, and the checkpoint's name and width of each part."""
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        hidden, inner = self.hidden_size, self.intermediate_size
        return {
            "qkv": (
                hidden,
                {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
            ),
            "out": (queries, {"self_attn.o_proj": hidden}),
            "gate_up": (hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
            "down": (inner, {"mlp.down_proj": hidden}),
        }

    @property
    def layer_parameters(self) -> int:
        """The number of weights in one layer's products."""
        return sum(width * sum(parts.values()) for width, parts in self.products.values())


def _ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())
