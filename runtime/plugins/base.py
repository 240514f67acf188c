"""What a plugin is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

PLUGINS: dict[str, type["Plugin"]] = {}


@dataclass(frozen=True)
class Plugin(ABC):
    """An operation from one packed `[tokens, width]` value to another.

    A subclass is a frozen dataclass whose fields are ints and floats, so that a plan can store them.
    Defining it registers it under its `name`.
    """

    name: ClassVar[str]
    in_place: ClassVar[bool] = False
    """Whether `out` may be `x` itself, which saves a copy."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            PLUGINS[cls.name] = cls

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the step's tensors that it takes after `x`, in order."""
        return ()

    def output(self, width: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        """The output's width and type, for an input of this width and type."""
        return width, dtype

    @abstractmethod
    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        """Fill `out` in plain PyTorch, on any device."""

    @abstractmethod
    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        """Fill `out` on the current CUDA stream, with no allocation or host wait. May overwrite `x`."""

    def __call__(
        self,
        x: torch.Tensor,
        state: Mapping[str, torch.Tensor],
        out: torch.Tensor | None = None,
        others: Sequence[torch.Tensor] = (),
    ) -> torch.Tensor:
        """`others` are further packed values, which it takes between `x` and the step's tensors."""
        if out is None:
            width, dtype = self.output(x.shape[1], x.dtype)
            out = x.new_empty((x.shape[0], width), dtype=dtype)
        run = self.kernel if x.is_cuda else self.reference
        run(out, x, *others, *(state[name] for name in self.state))
        return out


@dataclass(frozen=True)
class LayerPlugin(Plugin):
    """A plugin whose `state` names tensors of one layer."""

    layer: int
