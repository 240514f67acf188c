"""Compiling in a child process, so that a crash in TensorRT becomes an error with its log."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host import store
from llmctl.runtime.host.progress import progress

logger = logging.getLogger(__name__)

COMMAND = [sys.executable, "-P", "-m", "llmctl.builder.worker"]
LINES_QUOTED = 12
REUSE_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
"""Has glibc keep a layer's memory for the next one. Faulting it in anew takes longer than compiling."""


def run_worker(job: dict[str, Any]) -> None:
    environment = {**REUSE_MEMORY, **os.environ}
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        request.write(json.dumps(job).encode())
        request.seek(0)
        with subprocess.Popen(
            COMMAND, stdin=request, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child:
            try:
                failure = _follow(child.stdout or ())
            except BaseException:
                child.kill()
                raise
        if child.returncode == 0:
            return
        if failure.get("bad_input"):
            raise InputError(failure["error"])
        log.seek(0)
        text = log.read().decode(errors="replace")
    raise LlmctlError(_describe(failure.get("error") or _ending(child.returncode), text))


def _follow(lines: Iterable[bytes]) -> dict[str, Any]:
    """Show the child's progress and warnings, and return its report of an error if it made one."""
    failure: dict[str, Any] = {}
    with ExitStack() as stage:
        for report in (json.loads(line) for line in lines if line.startswith(b'{"')):
            if "stage" in report:
                stage.close()
                advance = stage.enter_context(progress(report["stage"], report["total"]))
            elif "done" in report:
                advance(report["done"])
            elif "warning" in report:
                logger.warning("%s", report["warning"])
            else:
                failure = report
    return failure


def _ending(status: int) -> str:
    if status > 0:
        return f"the compiler ended with status {status}"
    name = signal.Signals(-status).name
    return f"the compiler was ended by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")


def _describe(cause: str, log: str) -> str:
    lines = [f"the plans were not built: {cause}. `--backend torch` needs none."]
    path: Path = store.home() / "logs" / f"build-{store.value_digest(log)}.log"
    if log.strip():
        kept = store.remember(path, log)
        lines.append(f"The end of its log, {path}:" if kept else "The end of its log:")
        lines += [f"  {line[:300]}" for line in log.strip().splitlines()[-LINES_QUOTED:]]
    return "\n".join(lines)
