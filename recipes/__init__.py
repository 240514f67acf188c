"""The recipe schema, its loader and the shipped recipes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmctl.recipes.loader import load_recipe
    from llmctl.recipes.schema import Recipe

__all__ = ["Recipe", "load_recipe"]


def __getattr__(name: str) -> Any:
    """Lazy, so that importing the error classes does not import pydantic."""
    if name in __all__:
        return getattr(importlib.import_module("llmctl.recipes.loader"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
