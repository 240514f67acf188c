"""What the steps of a search will cost in time, going by those so far, and which of them still fit."""

import statistics
from dataclasses import dataclass

import numpy as np

from llmctl.api.tuning import axes as keys
from llmctl.api.tuning.lab import Lab
from llmctl.api.tuning.outlook import Candidate
from llmctl.api.tuning.record import Record

AWQ_SETUP = 3
"""How much longer than another precision AWQ takes to calibrate."""
MARGIN = 1.2


@dataclass
class Budget:
    seconds: float
    lab: Lab
    record: Record
    calibrates: bool
    """Whether a quantized precision takes long to make."""

    @property
    def left(self) -> float:
        return self.seconds - self.lab.clock()

    def repeats(self, run_seconds: float | np.ndarray) -> np.ndarray:
        """How often a finalist whose run takes so long is measured again."""
        return np.where(run_seconds < self.seconds / 30, 3, 2)

    def to_check(self, run_seconds: float | np.ndarray) -> np.ndarray:
        runs = self.repeats(run_seconds) * run_seconds
        return MARGIN * (self._start + runs + self.record.accuracy_seconds)

    def to_try(self, candidates: list[Candidate], run_seconds: np.ndarray) -> np.ndarray:
        """With the building of what is not built yet."""
        longest = max(each.setup_seconds or 0 for each in self.record.precisions.values())
        compiled = {
            each.precision for each in self.record.trials if each.setting.get(keys.BACKEND) == "tensorrt"
        }

        def setup(candidate: Candidate) -> float:
            precision, algo = candidate.precision, candidate.precision.setting.get(keys.ALGO)
            plans = candidate.setting.get(keys.BACKEND) == "tensorrt" and precision.name not in compiled
            if precision.setup_seconds is not None:
                return longest * plans
            if self.calibrates and precision.is_quantized:
                return longest * (plans + (AWQ_SETUP if algo == "int4_awq" else 1))
            return longest * plans + self._start + self.record.accuracy_seconds

        return run_seconds + self._start + np.array(list(map(setup, candidates)))

    @property
    def _start(self) -> float:
        """The first start also compiles kernels and loads the weights, so later ones take a part of it."""
        starts = [run["start_s"] for trial in self.record.trials for run in trial.runs if run["start_s"]]
        return statistics.median(starts[1:]) if starts[1:] else sum(starts) / 3
