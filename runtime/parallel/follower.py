"""The side of a rank other than 0: it takes orders, and never outlives rank 0."""

import os
import queue
import sys
import threading
import time
from typing import NoReturn

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host.team import CollectiveError, T, Team
from llmctl.runtime.host.terminal import printable
from llmctl.runtime.parallel.link import Kind, Link
from llmctl.runtime.parallel.messages import Failure, pack, unpack

SECONDS_TO_BE_STOPPED = 5


class Follower(Team):
    """A thread reads the link, since the main one may be stuck in a collective that only exiting ends."""

    def __init__(self, link: Link, rank: int, size: int, *, speaks: bool, linger: float = 0) -> None:
        """One rank on each machine `speaks` for a rank 0 that is gone. The others `linger`, in seconds."""
        self._speaks = speaks
        self.rank, self.size, self._link, self._linger = rank, size, link, linger
        self._inbox = queue.SimpleQueue[bytes | None]()
        self._exiting = threading.Lock()
        threading.Thread(target=self._watch, name="llmctl-rank-0", daemon=True).start()

    def receive(self) -> bytes | None:
        """The next order, or None at the end of a series of them."""
        return self._inbox.get()

    def gather(self, value: T) -> list[T]:
        self._link.send(Kind.VALUE, pack(value))
        return [unpack(payload, type(value)) for payload in unpack(self.receive() or b"", list[bytes])]

    def fail(self, error: BaseException) -> NoReturn:
        """Have rank 0 report the error, and end."""
        if isinstance(error, CollectiveError):  # The rank that caused it has the better story.
            time.sleep(SECONDS_TO_BE_STOPPED)
        text = str(error) if isinstance(error, LlmctlError) else f"{type(error).__name__}: {error}"
        text = text.encode(errors="backslashreplace").decode()  # It may quote a path that is not UTF-8.
        self._link.send(Kind.FAILED, pack(Failure(text, isinstance(error, InputError))))
        time.sleep(SECONDS_TO_BE_STOPPED)
        self._exit(f"rank {self.rank}: {text}")

    def orphaned(self) -> NoReturn:
        message = f"rank 0 of {self.size} has died or can't be reached, so all ranks have been stopped"
        self._exit(message if self._speaks else None)

    def _watch(self) -> None:
        while message := self._link.receive():
            kind, payload = message
            if kind == Kind.FAILED:
                self._exit(None)
            self._inbox.put(payload or None)
            if kind == Kind.LEAVE:
                return
        self.orphaned()

    def _exit(self, message: str | None) -> NoReturn:
        with self._exiting:
            try:
                if message:
                    print(printable(f"error: {message}"), file=sys.stderr, flush=True)
                else:
                    time.sleep(self._linger)
            finally:
                os._exit(1)
