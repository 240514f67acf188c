"""What a weight format is. Importing one imports no torch, so that a checkpoint can be refused at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from llmctl.recipes.errors import InputError

if TYPE_CHECKING:
    import torch

    from llmctl.runtime.checkpoint.folder import Part
    from llmctl.runtime.weights.linear import Linear
    from llmctl.runtime.weights.tensors import Tensors


@dataclass(frozen=True)
class Storage:
    """What a checkpoint's config says of its quantized projections. A format may add fields."""

    method: str
    """The format's key in the registry."""
    algo: str
    group_size: int | None = None
    """How many inputs share an INT4 scale. None is all of them."""

    def describe(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))


class Format(Protocol):
    """A module with these two functions."""

    def declare(self, config: dict[str, Any]) -> Storage | None:
        """Understand a quantization config, or raise an InputError that names the variant."""

    def read(self, storage: Any, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
        """The part's block of its projection, without the bias. None if that is not quantized."""


def declared_group_size(value: Any) -> int | None:
    if type(value) is not int or (value < 1 and value != -1):
        raise InputError(f"the quantization config's group_size is {value!r}, not a positive number or -1")
    return None if value == -1 else value
