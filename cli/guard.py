"""What surrounds every command: logs on stderr, `--debug`, and errors as messages with an exit status."""

import functools
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from llmctl.recipes.errors import LlmctlError

DebugOption = Annotated[bool, typer.Option("--debug", help="Show tracebacks and debug logs.")]

INTERRUPTED = 130


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, since a progress bar puts its own in place."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(label + self.format(record), file=sys.stderr, flush=True)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*, root_context: typer.Context, debug: bool, **arguments: Any) -> None:
        debug = debug or root_context.find_root().params.get("debug", False)
        logger, handler = logging.getLogger("llmctl"), _StderrHandler()
        before = logger.level, logger.propagate
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG if debug else logging.INFO)
        logger.propagate = False
        try:
            command(**arguments)
            sys.stdout.flush()
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except BrokenPipeError:  # Whatever read the output has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (Exception, KeyboardInterrupt) as error:
            if debug:
                traceback.print_exc()
            raise typer.Exit(_report(error)) from None
        finally:
            logger.removeHandler(handler)
            logger.setLevel(before[0])
            logger.propagate = before[1]

    signature, keyword = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter("root_context", keyword, annotation=typer.Context),
        inspect.Parameter("debug", keyword, annotation=DebugOption, default=False),
    ]
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, **{one.name: one.annotation for one in added}}
    return run


def _report(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    if isinstance(error, LlmctlError):
        if not error.shown:
            print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    print(f"error: {type(error).__name__}: {error}\n--debug shows where it happened", file=sys.stderr)
    return 1
