"""The child process that calibrates. `child.py` starts it, and reads its reports as lines of JSON."""

import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from llmctl.quant.calibration import calibrate
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint


def _report(**fields: Any) -> None:
    print(json.dumps(fields), file=sys.__stdout__, flush=True)  # `sys.stdout` is redirected around ModelOpt.


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _report(logger=record.name, level=record.levelno, message=record.getMessage())


def _end_with_parent() -> None:
    os.read(0, 1)  # Returns once the parent's end of the pipe is closed.
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends this process.
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logger = logging.getLogger("llmctl")
    logger.setLevel(job["log_level"])
    logger.handlers, logger.propagate = [_ToParent()], False
    if job["gpu"] is not None:
        torch.cuda.set_device(job["gpu"])
    try:
        calibrate(Recipe.from_dict(job["recipe"]), Checkpoint.open(Path(job["source"])), Path(job["folder"]))
    except LlmctlError as error:
        _report(error=str(error), bad_input=isinstance(error, InputError))


if __name__ == "__main__":
    main()
