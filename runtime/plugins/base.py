"""What a plugin is."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch

PLUGINS: dict[str, type["Plugin"]] = {}


@dataclass(frozen=True)
class Plugin(ABC):
    """An operation from one packed `[tokens, width]` value to another.

    A subclass is a frozen dataclass whose fields are ints and floats, so that a plan can store them.
    Defining it registers it under its `name`. One that only inherits a name leaves that to its parent.
    """

    name: ClassVar[str]
    in_place: ClassVar[bool] = False
    """Whether `out` may be `x` itself, which saves a copy."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)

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


def _register(plugin: type[Plugin]) -> None:
    if not hasattr(plugin, "name"):
        return
    if not _is_built_in(plugin):  # Every built-in name must be known before a user's is accepted.
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            import_module(f"{__package__}.{module.name}")
    holder = PLUGINS.get(plugin.name)
    if holder and "name" not in vars(plugin) and not inspect.isabstract(holder):
        return
    if holder and _is_built_in(holder) and not _is_built_in(plugin):
        raise ValueError(f"{plugin.name!r} is the name of a built-in plugin; give {plugin.__name__} another")
    PLUGINS[plugin.name] = plugin


def _is_built_in(plugin: type[Plugin]) -> bool:
    return plugin.__module__.startswith(f"{__package__}.")


@dataclass(frozen=True)
class LayerPlugin(Plugin):
    """A plugin whose `state` names tensors of one layer."""

    layer: int
