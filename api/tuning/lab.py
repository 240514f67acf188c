"""Measuring in a child process, so that a crash or a lack of memory ends a trial and not the search."""

from __future__ import annotations

import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from llmctl.recipes.errors import LlmctlError

if TYPE_CHECKING:
    from llmctl.api.tuning.texts import Texts
    from llmctl.bench.ceiling import Rates
    from llmctl.bench.report import Report
    from llmctl.bench.workload import Workload
    from llmctl.recipes.schema import Recipe

logger = logging.getLogger(__name__)

SECONDS_TO_END = 5


class MeasurementError(LlmctlError):
    """One measurement failed. The next one can go ahead."""


class OutOfTimeError(LlmctlError):
    """A measurement was stopped at the lab's deadline."""


def _workbench() -> Any:
    from llmctl.api.tuning.workbench import Workbench

    return Workbench()


class Lab:
    """All that a search asks of the machine. `Workbench` describes the measurements, and makes them."""

    def __init__(self, workbench: Callable[[], Any] = _workbench) -> None:
        self.deadline = math.inf
        self.on_waiting: Callable[[], None] = lambda: None
        self._workbench, self._started, self._warned = workbench, time.monotonic(), set[str]()
        self._child: tuple[Any, Connection] | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="llmctl-")
        self._log = Path(self._folder.name, "log")

    def clock(self) -> float:
        """The seconds since it was made."""
        return time.monotonic() - self._started

    def rates(self, dtype: str) -> Rates:
        return self._call("rates", dtype)

    def build(self, recipe: Recipe) -> None:
        self._call("build", recipe)

    def speed(self, recipe: Recipe, workload: Workload) -> tuple[Report, dict[str, Any]]:
        return self._call("speed", recipe, workload)

    def accuracy(self, recipe: Recipe, texts: Texts, unquantized_layers: Sequence[int]) -> dict[str, Any]:
        return self._call("accuracy", recipe, texts, unquantized_layers)

    def layer_costs(self, recipe: Recipe, texts: Texts) -> list[float]:
        return self._call("layer_costs", recipe, texts)

    def _connection(self) -> Connection:
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._workbench, self._log))
            with theirs:
                process.start()
            self._child = process, ours
        return self._child[1]

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _call(self, method: str, *arguments: Any) -> Any:
        """A failure rules out all that is heavier, so a process that dies gets a second chance."""
        try:
            return self._attempt(method, arguments)
        except (EOFError, OSError):
            logger.warning("Repeating a measurement, since %s", self._ending())
        try:
            return self._attempt(method, arguments)
        except (EOFError, OSError):
            raise MeasurementError(self._ending()) from None

    def _attempt(self, method: str, arguments: tuple[Any, ...]) -> Any:
        connection = self._connection()
        connection.send((method, arguments))
        while isinstance(answer := self._receive(connection), logging.LogRecord):
            self._forward(answer)
        if isinstance(answer, MeasurementError):
            self._stop()  # CUDA's errors stick, and a failed start may hold on to memory.
            raise answer
        return answer

    def _receive(self, connection: Connection) -> Any:
        while not connection.poll(0.5):
            self.on_waiting()
            if self.clock() > self.deadline:
                self._stop()
                raise OutOfTimeError("the budget ran out")
        return connection.recv()

    def _forward(self, record: logging.LogRecord) -> None:
        """Every start gives the same warnings, so each is shown once."""
        is_news = record.levelno >= logging.WARNING and record.getMessage() not in self._warned
        self._warned.add(record.getMessage())
        logger.log(record.levelno if is_news else logging.DEBUG, "%s", record.getMessage())

    def _ending(self) -> str:
        if self._child is None:
            return "its process could not be started"
        self._child[0].join(SECONDS_TO_END)
        status = self._stop() or 0
        if status == -signal.SIGKILL:
            return "its process was killed, perhaps for lack of memory"
        lines = self._log.read_text(errors="replace").strip().splitlines() if self._log.exists() else []
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        return f"its process ended {how}" + (f": {lines[-1][:300]}" if lines else "")

    def _stop(self) -> int | None:
        if self._child is None:
            return None
        (process, connection), self._child = self._child, None
        process.terminate()
        process.join(SECONDS_TO_END)
        process.kill()
        process.join()
        connection.close()
        return process.exitcode


def _serve(connection: Connection, make_workbench: Callable[[], Any], log: Path) -> None:
    """The child's life. What libraries print goes to the log, and llmctl's own messages to the parent."""
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(
        signal.SIGTERM, lambda number, frame: sys.exit(128 + number)
    )  # Removes half-written folders.
    threading.Thread(target=_end_with_parent, args=[log.parent], daemon=True).start()
    own = logging.getLogger("llmctl")
    own.addHandler(QueueHandler(SimpleNamespace(put_nowait=connection.send)))
    own.setLevel(logging.INFO)
    workbench = make_workbench()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(workbench, method)(*arguments))
        except Exception as error:
            logger.info("%s failed", method, exc_info=True)
            known = isinstance(error, LlmctlError)
            connection.send(MeasurementError(str(error) if known else f"{type(error).__name__}: {error}"))


def _end_with_parent(folder: Path) -> None:
    """Even if that is killed outright, so that the GPU is free for the next run."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
