"""What a block reads its weights through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.reading import read_linear
from llmctl.runtime.weights.tensors import Tensors


@dataclass(frozen=True)
class LayerReader:
    """One layer's tensors, by their names inside the layer."""

    checkpoint: Checkpoint
    tensors: Tensors
    index: int
    dtype: torch.dtype
    """Of activations and unquantized weights."""
    device: torch.device
    prepare: Callable[[Linear], Linear]
    """The back end's, which sees every GEMM's weights as they are read."""

    def full_name(self, name: str) -> str:
        return f"model.layers.{self.index}.{name}"

    def linear(self, key: str) -> Linear:
        """This rank's share of one of the spec's `gemms`, in whatever format it is stored."""
        biased = self.checkpoint.config.layers[self.index].gemms[key].biased
        return self.stack(key, self.checkpoint.parts(self.index, key), biased=biased)

    def stack(self, key: str, parts: Sequence[Part], *, biased: bool = False) -> Linear:
        name = self.full_name(key)
        return self.prepare(
            read_linear(self.checkpoint, self.tensors, name, parts, self.dtype, biased=biased)
        )

    def tensor(self, name: str, shape: tuple[int, ...], block: tuple[slice, ...] = ()) -> torch.Tensor:
        """In its stored type. `shape` is the whole tensor's, and `block` the slice of it to read."""
        return self.tensors.read(self.full_name(name), shape, block)

    def share(self, own: int, whole: int) -> slice:
        """This rank's `own` of `whole` places."""
        return self.checkpoint.share(own, whole)

    def norm_weight(self, name: str, width: int) -> torch.Tensor:
        """In float32, with the family's offset."""
        return self.tensor(f"{name}.weight", (width,)).float() + self.checkpoint.config.norm_offset
