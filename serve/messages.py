"""What passes between the HTTP process and the executor's: `Start` and `Ready` once, then the other two."""

from typing import Any

import msgspec

from llmctl.runtime.checkpoint.limits import Limits


class Start(msgspec.Struct):
    recipe: dict[str, Any]
    engine: bytes | None
    """A path, like each of the adapters."""
    adapters: dict[str, bytes]


class Ready(msgspec.Struct):
    checkpoint: bytes
    dtype: str
    limits: Limits


class Load(msgspec.Struct, array_like=True):
    """How busy the executor is. It comes with every update."""

    running: int = 0
    cache_usage: float = 0.0
    """The share of blocks that sequences hold, in the fullest group of layers."""
    preemptions: int = 0
    steps: int = 0
