"""Calibrating in a child process, for a caller that is one rank of a torch.distributed group.

ModelOpt takes the process's group for its own, and would wait for ranks that never calibrate.
"""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint

COMMAND = [sys.executable, "-P", "-m", "llmctl.quant.worker"]
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def is_in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def calibrate_in_child(recipe: Recipe, source: Checkpoint, folder: Path) -> None:
    """What the child logs or raises is logged or raised here."""
    job = {
        "recipe": recipe.to_dict(),
        "source": str(source.folder),
        "folder": str(folder),
        "gpu": torch.cuda.current_device() if torch.cuda.is_available() else None,
        "log_level": logging.getLogger("llmctl").getEffectiveLevel(),
    }
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(json.dumps(job).encode() + b"\n")
            child.stdin.flush()
            for report in (json.loads(line) for line in child.stdout if line.startswith(b'{"')):
                if "error" in report:
                    raise (InputError if report["bad_input"] else LlmctlError)(report["error"])
                logging.getLogger(report["logger"]).log(report["level"], "%s", report["message"])
            status = child.wait()
        finally:
            child.kill()
    if status:
        cause = f"signal {-status}, perhaps for lack of memory" if status < 0 else f"status {status}"
        raise LlmctlError(
            f"the process that calibrates ended with {cause}; run `llmctl quantize` with this recipe first"
        )
