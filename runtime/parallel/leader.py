"""Rank 0's side: it gives the orders, watches the others, and ends them all if one fails."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import ClassVar

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host.team import CollectiveError, T, Team
from llmctl.runtime.host.terminal import printable
from llmctl.runtime.parallel.link import Kind, Link
from llmctl.runtime.parallel.messages import Failure, pack, unpack

SECONDS_TO_LEARN_WHY = 3
SECONDS_TO_END = 10


class Leader(Team):
    owns_process: ClassVar[bool] = False
    """Whether the process is there only to be rank 0, so that another rank's failure may end it."""

    def __init__(self, links: Sequence[Link], children: Sequence[subprocess.Popen] = ()) -> None:
        """The links are to ranks 1 and up. So are the children, if this process started them."""
        self.size, self.busy, self.in_group = len(links) + 1, False, False
        self._links, self._children = links, children
        self._inboxes = [queue.SimpleQueue[bytes | None]() for _ in links]
        self._failure: LlmctlError | None = None
        self._lock, self._failed, self._closing = threading.RLock(), threading.Event(), False
        self._last_resort = threading.Timer(SECONDS_TO_END, self._exit)
        self._last_resort.daemon = True
        # Unlike `atexit`, this runs after the finalizers of what is made later, such as an LLM.
        self.close = weakref.finalize(self, self._close)
        for rank in range(1, self.size):
            threading.Thread(
                target=self._watch, args=(rank,), name=f"llmctl-rank-{rank}", daemon=True
            ).start()

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        for link in self._links:
            link.send(kind, payload)

    def gather(self, value: T) -> list[T]:
        payloads = [pack(value)]
        for inbox in self._inboxes:
            self._check()
            payloads.append(inbox.get() or b"")
        self._check()
        self.send(Kind.VALUE, pack(payloads))
        return [unpack(payload, type(value)) for payload in payloads]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around work that all ranks do. If it fails anywhere, it ends everywhere with the first cause."""
        self._check()
        try:
            yield
        except BaseException as error:
            if isinstance(error, CollectiveError):
                self._failed.wait(SECONDS_TO_LEARN_WHY)
            if self._fail(LlmctlError(f"the ranks have been stopped: {str(error) or 'interrupted'}")):
                raise
        self._check()  # After an abort, a GPU's step ends without an error and with nonsense.

    def _check(self) -> None:
        if self._failure:
            raise self._failure from None

    def _watch(self, rank: int) -> None:
        while message := self._links[rank - 1].receive():
            kind, payload = message
            if kind == Kind.FAILED:
                failure = unpack(payload, Failure)
                error_type = InputError if failure.bad_input else LlmctlError
                self._fail(error_type(f"rank {rank}: {failure.text}"), theirs=True)
            else:
                self._inboxes[rank - 1].put(payload)
        if not self._closing:
            text = f"rank {rank} of {self.size} {self._ending(rank)}, so all ranks have been stopped"
            self._fail(LlmctlError(text), theirs=True)

    def _ending(self, rank: int) -> str:
        if not self._children:
            return "has died, or its machine can't be reached"
        if (status := self._children[rank - 1].wait()) >= 0:
            return f"ended with status {status}"
        name = signal.Signals(-status).name
        return f"was ended by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")

    def _fail(self, error: LlmctlError, *, theirs: bool = False) -> bool:
        """Stop the other ranks, and wake whatever waits for them. False if that is done already."""
        with self._lock:
            if self._failure:
                return False
            if theirs and self.owns_process:  # Now, since torchrun may end this process at any moment.
                print(printable(f"error: {error}"), file=sys.stderr, flush=True)
                error.shown = True
                self._last_resort.start()
            self._failure = error
            for child in self._children:
                child.kill()
            self.send(Kind.FAILED)
            for inbox in self._inboxes:
                inbox.put(None)
            self._failed.set()
            if self.in_group:
                from llmctl.runtime.parallel import group

                group.abort()
            return True

    def _exit(self) -> None:
        os._exit(self._failure.exit_status if self._failure else 1)

    def _close(self) -> None:
        self._closing = True
        if self.busy or not self.in_group:
            self._fail(LlmctlError("the ranks have been shut down"))
        self.send(Kind.LEAVE)
        try:
            if self.in_group:
                from llmctl.runtime.parallel import group

                with self._lock:
                    self.in_group = False
                group.leave()
            with contextlib.suppress(subprocess.TimeoutExpired):
                for child in self._children:
                    child.wait(SECONDS_TO_END)
        finally:
            for child in self._children:
                child.kill()
                child.wait()
            self._last_resort.cancel()
