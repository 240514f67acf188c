"""A few prompts and their reference logits, against which plans are checked on each new machine."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.backends.base import Backend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.models.setup import Setup


def probe_setup(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, limits: Limits) -> Setup:
    """Probes run with the default options, whatever the user's: another cache type would move the logits."""
    return Setup(checkpoint, device, dtype, limits, RuntimeConfig.from_dict({}))


def logit_error(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """The rows' mean relative distance. Rows are centred first, since a shift changes no probability."""
    logits, reference = (x.float().cpu() - x.float().cpu().mean(1, keepdim=True) for x in (logits, reference))
    return ((logits - reference).norm(dim=1) / reference.norm(dim=1).clamp_min(1e-12)).mean().item()


@dataclass(frozen=True)
class Probes:
    prompts: list[list[int]]
    logits: torch.Tensor
    """One row for each token of each prompt."""
    tolerance: float
    """The largest `logit_error` that rounding explains in this model."""

    @classmethod
    def read(cls, path: Path) -> "Probes":
        with safe_open(path, "pt") as file:
            notes = json.loads(file.metadata()["probes"])
            return cls(notes["prompts"], file.get_tensor("logits"), notes["tolerance"])

    def write(self, path: Path) -> None:
        notes = json.dumps({"prompts": self.prompts, "tolerance": self.tolerance})
        save_file({"logits": self.logits.contiguous()}, path, {"probes": notes})

    def error_of(self, backend: Backend, setup: Setup) -> float:
        with torch.inference_mode():
            return logit_error(backend.forward(prompt_state(setup, self.prompts)), self.logits)
