"""A model's shape, read from its folder without importing torch or transformers."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.base import BlockSpec, LayerSpec
from llmctl.runtime.checkpoint.cache_specs import CacheSpec, PagedKV
from llmctl.runtime.checkpoint.families import family_of
from llmctl.runtime.checkpoint.keys import Config, refuse, size
from llmctl.runtime.checkpoint.rope import context_length
from llmctl.runtime.host.files import read_json

MOST_LAYERS = 4096
MTP_PREFIXES = (
    ("mtp.layers.0.", "model.layers.0."),
    ("mtp.norm.", "model.norm."),
    ("mtp.", "mtp."),
    ("", None),
)


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    """What config.json says. A stored head that differs from the embedding overrules it."""
    half_dtype: str
    """The 16-bit type that suits the model: `float16` if it was saved so, else `bfloat16`."""
    eos_token_ids: frozenset[int]
    prefixes: tuple[tuple[str, str | None], ...] = ()
    """The family's, which `own_name` applies."""
    norm_offset: float = 0.0
    """Added to every norm's stored weights."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Multiplies each block's output before that joins the residual stream."""
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    """If positive, the logits are `logit_cap * tanh(logits / logit_cap)`."""
    ships_mtp: bool = False
    """Whether the family's checkpoints come with a multi-token prediction head."""

    @classmethod
    def from_folder(cls, folder: Path) -> "ModelConfig":
        path = folder / "config.json"
        config, generation = read_json(path), read_json(folder / "generation_config.json", required=False)
        try:
            return cls.from_dict(config, generation)
        except KeyError as error:
            raise InputError(f"{path}: the key {error} is missing") from None
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, outer: Config, generation: Config | None = None) -> "ModelConfig":
        family = family_of(outer)
        config = {**family.defaults, **family.text_config(outer)}
        refuse(config, *family.refused)
        if not config.get("is_causal", True):
            raise InputError("is_causal is off, but llmctl runs only causal attention")
        if (count := size(config, "num_hidden_layers")) > MOST_LAYERS:
            raise InputError(f"num_hidden_layers is {count}, but llmctl runs at most {MOST_LAYERS}")
        saved_as = _first("dtype", config, outer) or _first("torch_dtype", config, outer)
        fields: dict[str, Any] = {
            "architecture": family.architecture,
            "vocab_size": size(config, "vocab_size"),
            "hidden_size": size(config, "hidden_size"),
            "layers": tuple(family.layer(config, at) for at in range(count)),
            "max_positions": context_length(config),
            "norm_eps": float(config.get("rms_norm_eps", 1e-6)),
            "tied_embeddings": bool(_first("tie_word_embeddings", outer, config)),
            "half_dtype": "float16" if saved_as == "float16" else "bfloat16",
            "eos_token_ids": _ids(_first("eos_token_id", generation or {}, outer, config)),
            "prefixes": tuple(family.prefixes.items()),
        }
        return cls(**fields | family.extras(config))

    def own_name(self, stored: str) -> str | None:
        """What llmctl calls a stored tensor, or None if it is no part of the text model."""
        for prefix, replacement in self.prefixes:
            if stored.startswith(prefix):
                return None if replacement is None else replacement + stored.removeprefix(prefix)
        return stored

    def mtp_head(self) -> "ModelConfig":
        """The multi-token prediction head. Its one layer is like this model's attention layers."""
        layer = next(each for each in self.layers if isinstance(each.mixer.cache, PagedKV))
        return replace(self, layers=(layer,), prefixes=MTP_PREFIXES)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def block_counts(self) -> Counter[BlockSpec]:
        """Each distinct block, and how many layers have it."""
        return Counter(block for layer in self.layers for block in layer.blocks)

    def algo_problem(self, algo: str) -> str | None:
        """Why this model can't run with weights that are quantized so."""
        return next(filter(None, (block.algo_problem(algo) for block in self.block_counts)), None)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """What each layer keeps between steps."""
        return tuple(layer.mixer.cache for layer in self.layers)

    def sequence_bytes(self, length: int, item_bytes: int) -> int:
        """What all layers keep for one sequence of this length, if windows drop nothing."""
        return sum(
            spec.bytes_per_token(item_bytes) * length
            if isinstance(spec, PagedKV)
            else spec.bytes_per_sequence(item_bytes)
            for spec in self.cache_specs
        )

    @property
    def activation_width(self) -> int:
        """The most values that a layer holds at once for one token, to estimate a step's memory."""
        return max(block.activation_width for block in self.block_counts)

    @property
    def block_parameters(self) -> int:
        """The number of weights in the matrices of all layers."""
        return sum(count * block.parameters for block, count in self.block_counts.items())

    @property
    def stream_scale(self) -> float:
        """The residual stream is held divided by this, so that no layer has to apply a scale.

        Norms after the blocks can absorb any factor. There the embedding's scale is taken, which also keeps
        Gemma's large stream within float16.
        """
        normed = all(layer.output_norms for layer in self.layers)
        return self.embedding_scale if normed else self.residual_scale


def _first(key: str, *configs: Config) -> Any:
    return next((config[key] for config in configs if config.get(key) not in (None, [])), None)


def _ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())
