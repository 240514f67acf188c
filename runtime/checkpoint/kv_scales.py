"""The names under which checkpoints store the scales of an FP8 KV cache."""

from typing import Protocol

SPELLINGS = (
    "self_attn.{0}_proj.{0}_scale",  # ModelOpt
    "self_attn.{0}_scale",  # compressed-tensors
    "self_attn.{0}_proj.output_scale",  # Quark, and early compressed-tensors
    "self_attn.attn.{0}_scale",  # vLLM's own modules
    "self_attn.qkv_proj.{0}_scale",
    "self_attn.qkqkv_proj.{0}_scale",
    "self_attn.kv_scale",  # AutoFP8, with one scale for keys and values
)
NAMES = frozenset(spelling.format(kind) for spelling in SPELLINGS for kind in "kv")
"""Inside a layer."""


class Names(Protocol):
    def __contains__(self, name: str, /) -> bool: ...


def find_kv_scale(stored: Names, layer: int, kind: str) -> str | None:
    """The name of a layer's scale, if it has one. `kind` is `k` or `v`."""
    names = (f"model.layers.{layer}.{spelling.format(kind)}" for spelling in SPELLINGS)
    return next((name for name in names if name in stored), None)
