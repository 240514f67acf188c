"""Starting an engine."""

from llmctl.runtime.engine.engine import Engine

__all__ = ["Engine"]
