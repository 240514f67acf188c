"""The child process that compiles an engine's plans. `child.py` starts it."""

import faulthandler
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from llmctl.builder.plans import PlanWriter
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.manifest import PlanSpec


def main() -> int:
    """Read a job from stdin, and report on stdout, a JSON object a line. All else goes to stderr."""
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    faulthandler.enable()
    torch.set_num_threads(1)  # Its threads spin at each small operation, which stalls a busy machine.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("llmctl").setLevel(logging.DEBUG)

    def report(**values: Any) -> None:
        reports.write(json.dumps(values) + "\n")  # Raises once the parent is gone, which ends this process.

    @contextmanager
    def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
        report(stage=what, total=total)
        yield lambda count: report(done=count)

    job = json.load(sys.stdin)
    recipe, spec = Recipe.from_dict(job["recipe"]), PlanSpec.model_validate(job["plans"])
    try:
        for warning in PlanWriter(Path(job["folder"]), recipe, spec, progress).write():
            report(warning=warning)
    except (LlmctlError, OSError) as error:
        report(error=str(error), bad_input=isinstance(error, InputError))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
