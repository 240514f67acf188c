"""Messages between rank 0 and another rank, over a socket that also tells each when the other is gone."""

import contextlib
import enum
import socket
import struct
import threading

HEADER = struct.Struct("!BQ")
SECONDS_OF_SILENCE = 10
"""After which a machine that no longer answers is taken for dead."""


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
