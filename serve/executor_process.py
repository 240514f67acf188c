"""The executor's own process, as the HTTP process starts and ends it. Imports nothing heavy.

It also builds the engine if need be, so the HTTP process never touches the GPU.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys

from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.parallel.link import Kind, Link
from llmctl.runtime.parallel.messages import pack, unpack
from llmctl.serve.messages import Ready, Start
from llmctl.serve.options import Served

logger = logging.getLogger(__name__)

COMMAND = [sys.executable, "-P", "-m", "llmctl", "serve-executor"]
"""Calls `executor_main.run` with the descriptor that follows, and reports its errors as any command does."""
SECONDS_TO_END = 20


class ExecutorProcess:
    def __init__(self, served: Served) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            debug = ["--debug"] if logger.isEnabledFor(logging.DEBUG) else []
            # A session of its own, so that Ctrl-C reaches only the server, which drains first.
            self._child = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), *debug],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._link = Link(self.connection)
        start = Start(
            served.recipe.model_dump(mode="json", exclude_unset=True),
            os.fsencode(served.engine) if served.engine else None,
            {name: os.fsencode(folder) for name, folder in served.adapters.items()},
        )
        self._link.send(Kind.VALUE, pack(start))

    def wait_until_ready(self) -> Ready:
        if message := self._link.receive():
            return unpack(message[1], Ready)
        error, status = self.failure(), self._child.returncode
        if status > 0:  # It has said why.
            error.exit_status, error.shown = status, True
        raise error

    def failure(self) -> LlmctlError:
        """For when it has closed the connection."""
        if (status := self._wait()) >= 0:
            return LlmctlError(f"the executor has stopped with status {status}")
        name = signal.Signals(-status).name
        cause = ", perhaps for lack of memory" if name == "SIGKILL" else ""
        return LlmctlError(f"the executor was ended by {name}{cause}")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._child.terminate()  # It heeds this only while it starts.
        self._wait()
        self.connection.close()

    def _wait(self) -> int:
        try:
            return self._child.wait(SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self._child.kill()
            return self._child.wait()
