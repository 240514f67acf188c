"""Messages between rank 0 and another rank, over a socket that also tells each when the other is gone."""

import contextlib
import dataclasses
import enum
import io
import pickle
import socket
import struct
import sys
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

HEADER = struct.Struct("!BQ")
SECONDS_OF_SILENCE = 10
"""After which a machine that no longer answers is taken for dead."""
PLAIN_TYPES = {
    "builtins": ("range", "slice"),
    "numpy": ("dtype", "ndarray", "_frombuffer", "_reconstruct", "scalar"),
    "pathlib": ("Path", "PosixPath"),
}


class Kind(enum.IntEnum):
    VALUE = 0
    STEP = 1
    END = 2
    """Of an engine's steps."""
    LEAVE = 3
    FAILED = 4
    """The sender has failed. This does not wait its turn."""


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._file, self._sending = connection, connection.makefile("rb"), threading.RLock()
        if connection.family != socket.AF_UNIX:
            _tune(connection)

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        """A broken link is left for its reader to find, so that it is reported once."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(HEADER.pack(kind, len(payload)) + payload)

    def receive(self) -> tuple[Kind, bytes] | None:
        """The next message, or None once the other end is gone. That closes this end."""
        with contextlib.suppress(OSError, struct.error):
            kind, size = HEADER.unpack(self._file.read(HEADER.size))
            if len(payload := self._file.read(size)) == size:
                return Kind(kind), payload
        with self._sending:
            self._file.close()
            self._socket.close()
        return None


def encode(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=5)
    if torch := sys.modules.get("torch"):  # A tensor's own way to be pickled nests another pickle.
        pickler.dispatch_table = {torch.Tensor: _take_apart}
    pickler.dump(value)
    return file.getvalue()


def decode(payload: bytes) -> Any:
    return _DataOnly(io.BytesIO(payload)).load()


def _take_apart(tensor: "torch.Tensor") -> tuple[Any, ...]:
    import torch

    data = tensor.reshape(-1).contiguous().view(torch.uint8).numpy()
    return _tensor, (data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> "torch.Tensor":
    import torch

    return torch.from_numpy(data).view(getattr(torch, dtype)).view(shape)


class _DataOnly(pickle.Unpickler):
    """Builds only plain values, arrays, tensors and the runtime's own records."""

    def find_class(self, module: str, name: str) -> Any:
        if name in PLAIN_TYPES.get(module.partition(".")[0], ()) or (module, name) == (__name__, "_tensor"):
            return super().find_class(module, name)
        if module.startswith("llmctl.runtime.") and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, tuple)):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data, so ranks can't exchange it")


def _tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": 2,
        "TCP_KEEPINTVL": 2,
        "TCP_KEEPCNT": SECONDS_OF_SILENCE // 2,
        "TCP_USER_TIMEOUT": 1000 * SECONDS_OF_SILENCE,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
