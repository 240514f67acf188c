"""What surrounds every command: logs on stderr, `--debug`, and errors as messages with an exit status."""

import errno
import functools
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from llmctl.cli.flag_groups import ungrouped, with_parameters
from llmctl.cli.streams import OutputLostError, stop_when_output_is_lost
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host.terminal import printable

DebugOption = Annotated[bool, typer.Option("--debug", help="Show tracebacks and debug logs.")]

INTERRUPTED = 130

_ELSEWHERE = "write elsewhere (LLMCTL_HOME moves the cache)"
_STORAGE_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), f"free some space, or {_ELSEWHERE}"),
    **dict.fromkeys((errno.EROFS, errno.EFBIG), _ELSEWHERE),
}
_PATH_REMEDIES = {
    **dict.fromkeys((errno.EACCES, errno.EPERM), "check its permissions, and those of its folder"),
    **dict.fromkeys(
        (errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
        "check the path, and any links in it",
    ),
}


def guarded(command: Callable[..., None], *, output_is_the_work: bool = False) -> Callable[..., None]:
    """With `output_is_the_work`, the command stops once nobody reads its stdout. Any other goes on."""
    command = ungrouped(command)

    @functools.wraps(command)
    def run(*, root_context: typer.Context, debug: bool, **arguments: Any) -> None:
        debug = debug or root_context.find_root().params.get("debug", False)
        if output_is_the_work:
            stop_when_output_is_lost()
        try:
            with _logging_to_stderr(debug):
                command(**arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except OutputLostError:
            pass  # `main` tells a closed pipe from a full disk.
        except (Exception, KeyboardInterrupt) as error:
            if debug:
                _say(traceback.format_exc().rstrip())
            raise typer.Exit(report_error(error)) from None

    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter("root_context", keyword, annotation=typer.Context),
        inspect.Parameter("debug", keyword, annotation=DebugOption, default=False),
    ]
    return with_parameters(run, [*inspect.signature(command).parameters.values(), *added])


def report_error(error: BaseException) -> int:
    """Print what went wrong, and return the exit status."""
    if isinstance(error, KeyboardInterrupt):
        _say("interrupted")
        return INTERRUPTED
    known = error if isinstance(error, LlmctlError) else _as_input_error(error)
    if known is None:
        _say(f"error: {type(error).__name__}: {error}\n--debug shows where it happened")
        return 1
    if not known.shown:
        _say(f"error: {known}")
    return known.exit_status


def _as_input_error(error: BaseException) -> InputError | None:
    """A failure of the file system that the user can put right."""
    if isinstance(error, OSError) and error.errno is not None:
        paths = [str(path) for path in (error.filename, error.filename2) if path is not None]
        remedies = {**_STORAGE_REMEDIES, **(_PATH_REMEDIES if paths else {})}
        if remedy := remedies.get(error.errno):
            where = " to ".join(paths) or "a file could not be written"
            return InputError(f"{where}: {error.strerror}; {remedy}")
    for number, remedy in _STORAGE_REMEDIES.items():
        if os.strerror(number) in str(error):  # safetensors and `shutil.copytree` only quote the cause.
            return InputError(f"a file could not be written: {os.strerror(number)}; {remedy}")
    return None


def _say(text: str) -> None:
    """Looks stderr up for each line, since a progress bar puts its own in place."""
    print(printable(text), file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _say(label + self.format(record))


@contextmanager
def _logging_to_stderr(debug: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("llmctl"), _StderrHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
