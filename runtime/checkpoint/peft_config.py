"""A PEFT adapter's folder and settings, checked without importing torch."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Keys that we apply, that the stored tensors already reflect, or that matter only to training. Any other
# key that is set is refused, so that a variant which PEFT adds later is never run as plain LoRA.
UNDERSTOOD = frozenset(
    """auto_mapping base_model_name_or_path ensure_weight_tying eva_config exclude_modules fan_in_fan_out
    inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout
    megatron_config megatron_core peft_type peft_version qalora_group_size r rank_pattern alpha_pattern
    revision runtime_config target_modules task_type use_rslora""".split()  # noqa: SIM905
)
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""
NAMES = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "bias": "trained biases",
    "target_parameters": "LoRA on experts or their router",
}


@dataclass(frozen=True)
class PeftConfig:
    folder: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "PeftConfig":
        if not (folder / CONFIG).is_file():
            what = f"it has no {CONFIG}" if folder.is_dir() else "no such folder"
            raise InputError(f"{folder} is not an adapter: {what}; give a folder that PEFT saved")
        config = cls(folder, read_json(folder / CONFIG))
        if problem := config._unsupported():
            raise InputError(
                f"{folder / CONFIG}: {problem} can't be applied, only plain LoRA; "
                "merge the adapter into the model with PEFT's merge_and_unload"
            )
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"{folder / WEIGHTS}: no such file; llmctl reads adapters as safetensors only")
        return config

    @property
    def covers_every_layer(self) -> bool:
        """Whether a projection that is adapted in one layer must be in all."""
        targets = self.values.get("target_modules")
        narrowed = self.values.get("layers_to_transform") is not None or self.values.get("exclude_modules")
        return (
            isinstance(targets, list) and not narrowed and not any(re.search(r"\d", f"{t}") for t in targets)
        )

    def scaling(self, module: str, rank: int) -> float:
        """What multiplies `B @ A` of a module's factors, which are stored with this rank."""
        try:
            declared, alpha = (
                self._own("r", "rank_pattern", module),
                self._own("lora_alpha", "alpha_pattern", module),
            )
            scaling = alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)
        except (re.error, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.folder / CONFIG}: its ranks, alphas or patterns are wrong: {error}"
            ) from None
        if declared != rank:
            raise InputError(f"{self.folder}: {module} has rank {rank}, but {CONFIG} says {declared}")
        return scaling

    def _own(self, key: str, patterns: str, module: str) -> Any:
        """The first pattern that matches the end of the module's name, from a dot on, overrides `key`."""
        for pattern, value in (self.values.get(patterns) or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        return self.values.get(key, 8)

    def _unsupported(self) -> str | None:
        values = self.values
        if str(values.get("peft_type", "LORA")).upper() != "LORA":
            return f"an adapter of type {values['peft_type']}"
        if values.get("init_lora_weights") not in PLAIN_STARTS:
            return f"init_lora_weights {values['init_lora_weights']!r}, which changes the base model,"
        for key, value in values.items():
            if key not in UNDERSTOOD and value and value != "none":
                return f"{NAMES[key]} ({key})" if key in NAMES else key
        return None
