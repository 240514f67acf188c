"""calibration.json: what a checkpoint was calibrated on, and what quantizing cost it."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from llmctl.quant.settings import sample_count
from llmctl.recipes.errors import GateError, InputError
from llmctl.recipes.schema import QuantizationConfig
from llmctl.runtime.host import machine
from llmctl.runtime.host.files import read_json

logger = logging.getLogger(__name__)

FILE = "calibration.json"
LARGE_INCREASE = 10.0
"""Percent of perplexity. A sound FP8 checkpoint loses a few, and so does a large model in INT4."""


@dataclass(frozen=True)
class CalibrationRecord:
    dataset: str
    """What was really used."""
    fallback_from: str | None
    """The data set that was asked for, if it could not be reached."""
    samples: int
    tokens: int
    device: str
    held_out: str
    """Where the text of the two perplexities came from."""
    held_out_tokens: int
    perplexity_before: float
    perplexity_after: float
    unseen_experts: int | None = None
    """How many experts, over all layers, no sample reached. None if no experts were calibrated."""

    @classmethod
    def read(cls, folder: Path) -> "CalibrationRecord | None":
        values = read_json(folder / FILE, required=False)
        fields = dataclasses.fields(cls)
        if any(field.name not in values and field.default is dataclasses.MISSING for field in fields):
            return None  # Another program's file of that name.
        for name in ("perplexity_before", "perplexity_after"):
            if type(values[name]) not in (int, float) or values[name] <= 0:
                raise InputError(f"{folder / FILE}: {name} is no positive number; quantize the model again")
        return cls(**{field.name: values[field.name] for field in fields if field.name in values})

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n")

    def judge(self, wanted: QuantizationConfig) -> None:
        """Say what was lost, and raise if that is more than the recipe allows."""
        increase = 100 * (self.perplexity_after / self.perplexity_before - 1)
        finding = (
            f"quantizing took perplexity from {self.perplexity_before:.2f} to {self.perplexity_after:.2f} "
            f"({increase:+.1f}%) on {self.held_out_tokens} held-out tokens"
        )
        remedy = "calibrate on more text, of the kind that the model will see"
        if wanted.kv_cache == "fp8":
            remedy = f"try quantization.kv_cache: none, since an FP8 KV cache ruins some models, or {remedy}"
        if wanted.algo == "int4_awq":
            remedy = f"small models suffer most from INT4: try algo: fp8 or a smaller group_size, or {remedy}"
        self._note_a_small_cpu_run(wanted)
        if self.unseen_experts:
            logger.info(
                "%d experts saw no token during calibration; each takes the input scales of its whole layer",
                self.unseen_experts,
            )
        limit = wanted.max_perplexity_increase
        if limit is not None and not increase <= limit:
            raise GateError(f"{finding}, but quantization.max_perplexity_increase is {limit:g}%; {remedy}")
        if increase <= max(LARGE_INCREASE, limit or 0):
            logger.info("%s", finding.capitalize())
        else:
            logger.warning("%s, which is a large loss; %s", finding, remedy)

    def _note_a_small_cpu_run(self, wanted: QuantizationConfig) -> None:
        if self.device == "cpu" and wanted.calibration.samples == "auto" and machine.find_gpu():
            logger.info(
                "It was calibrated on a CPU, on %d samples; to calibrate on more here, "
                "set quantization.calibration.samples: %d",
                self.samples,
                sample_count(wanted, "cuda"),
            )
