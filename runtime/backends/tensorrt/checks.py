"""Reference inputs and outputs of each plan, against which it is checked by itself on each new machine."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from llmctl.runtime.weights.fp8 import widen


def row_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    found, expected = widen(found), widen(expected)
    return (found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-12)


@dataclass(frozen=True)
class Checks:
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """The same few rows of every value that a plan takes or gives."""
    tolerances: dict[str, float] = field(default_factory=dict)
    """For each output, the largest mean of `row_errors` that rounding explains."""

    @classmethod
    def read(cls, path: Path, device: torch.device) -> "Checks":
        with safe_open(path, "pt") as file:
            values = {name: file.get_tensor(name).to(device) for name in file.keys()}  # noqa: SIM118
            return cls(values, json.loads(file.metadata()["tolerances"]))

    def write(self, path: Path) -> None:
        save_file(self.values, path, {"tolerances": json.dumps(self.tolerances)})

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.values.values())))

    def rows(self, name: str, picked: torch.Tensor) -> torch.Tensor:
        value = self.values[name]
        return value[picked] if value.itemsize > 1 else value.view(torch.uint8)[picked].view(value.dtype)
