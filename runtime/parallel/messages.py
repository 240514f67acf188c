"""What the ranks tell each other besides steps, and its form as bytes. A message is data, never code."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class Invitation(msgspec.Struct, frozen=True):
    """Tells a spawned rank how to join the torch.distributed group."""

    store_port: int
    gpus: list[int] | None
    """By rank. None on a CPU."""
    backend: str | None
    num_threads: int


class Job(msgspec.Struct, frozen=True):
    """Tells a rank which engine to load."""

    folder: bytes
    """As `os.fsencode` gives it, since a path need not be valid UTF-8."""
    checkpoint_digest: str
    recipe: dict[str, Any]


class Failure(msgspec.Struct, frozen=True):
    """Tells rank 0 why a rank is about to end."""

    text: str
    bad_input: bool


def pack(message: Any) -> bytes:
    return msgspec.msgpack.encode(message)


def unpack(payload: bytes, expected: type[T]) -> T:
    """Raises msgspec.ValidationError if the payload holds another type."""
    return msgspec.msgpack.decode(payload, type=expected)
