"""Messages as bytes: MessagePack, which can hold nothing but data, with arrays and tensors added."""

from typing import Any, get_origin

import msgspec
import numpy as np
import torch


def encode(message: Any) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_take_apart)


def decode(payload: bytes, kind: Any) -> Any:
    """The message, checked against its type."""
    return msgspec.msgpack.decode(payload, type=kind, dec_hook=_put_together)


def _take_apart(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, torch.Tensor):  # As bytes, since NumPy has no bfloat16.
        raw = value.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), raw
    if isinstance(value, range):
        return value.start, value.stop
    raise NotImplementedError(f"a {type(value).__name__} is not plain data, so no message can hold it")


def _put_together(kind: Any, parts: Any) -> Any:
    if kind is range:
        return range(*parts)
    dtype, shape, raw = parts
    if (get_origin(kind) or kind) is np.ndarray:
        return np.frombuffer(bytearray(raw), dtype).reshape(shape)
    return torch.frombuffer(bytearray(raw), dtype=getattr(torch, dtype)).view(shape)
