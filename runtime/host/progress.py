"""Progress on stderr: a bar on a terminal, an occasional log line elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0

ShowProgress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""What stands in for `progress` where something else shows it."""


@contextmanager
def progress(what: str, total: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many more of `total` items are done."""
    console = Console(stderr=True)
    if not show:
        yield lambda count: None
    elif console.is_terminal:
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(what, total=total)
            yield lambda count: bar.advance(task, count)
    else:
        done, last_line = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, last_line
            done += count
            if count and (done == total or time.monotonic() - last_line > SECONDS_BETWEEN_LINES):
                last_line = time.monotonic()
                logger.info("%s: %d/%d", what, done, total)

        yield advance
