"""Loading either TensorRT, with the one logger that it allows a process."""

import importlib
import logging
from collections import deque
from functools import cache
from typing import Any

from llmctl.recipes.errors import LlmctlError

logger = logging.getLogger(__name__)


class PlanError(LlmctlError):
    """A plan could not be compiled, loaded or run, or gave wrong logits."""


class Library:
    def __init__(self, name: str) -> None:
        try:
            trt: Any = importlib.import_module(name.replace("-", "_"))
        except (ImportError, OSError) as error:
            raise PlanError(f"{name} does not load ({error}); reinstall it") from None
        errors: deque[str] = deque(maxlen=4)

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                    errors.append(message)
                if severity != trt.ILogger.VERBOSE:
                    logger.debug("%s: %s", name, message)

        self.name, self.trt, self.logger, self._errors = name, trt, Logger(), errors

    def failure(self, what: str) -> PlanError:
        """An error that quotes TensorRT, whose calls report a failure by a false result and a log line."""
        said = "; ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return PlanError(f"{self.name} could not {what}: {said}")


@cache
def load_library(name: str) -> Library:
    return Library(name)
