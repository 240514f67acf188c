"""Quantize, build, run and benchmark fast inference engines for Hugging Face language models.

Everything here is imported on first use, so that `llmctl --help` stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmctl.api.handle import Delta as Delta
    from llmctl.api.handle import FailedOutput as FailedOutput
    from llmctl.api.handle import RequestHandle as RequestHandle
    from llmctl.api.llm import LLM as LLM
    from llmctl.recipes.build_options import BuildConfig as BuildConfig
    from llmctl.recipes.errors import GateError as GateError
    from llmctl.recipes.errors import InputError as InputError
    from llmctl.recipes.errors import LlmctlError as LlmctlError
    from llmctl.recipes.loader import load_recipe as load_recipe
    from llmctl.recipes.lora_options import PeftCacheConfig as PeftCacheConfig
    from llmctl.recipes.runtime_options import KvCacheConfig as KvCacheConfig
    from llmctl.recipes.runtime_options import RuntimeConfig as RuntimeConfig
    from llmctl.recipes.scheduler_options import DynamicBatchConfig as DynamicBatchConfig
    from llmctl.recipes.scheduler_options import SchedulerConfig as SchedulerConfig
    from llmctl.recipes.schema import CalibrationConfig as CalibrationConfig
    from llmctl.recipes.schema import QuantizationConfig as QuantizationConfig
    from llmctl.recipes.schema import Recipe as Recipe
    from llmctl.recipes.speculative_options import LookaheadDecodingConfig as LookaheadDecodingConfig
    from llmctl.recipes.speculative_options import NGramDecodingConfig as NGramDecodingConfig
    from llmctl.recipes.speculative_options import SpeculativeConfig as SpeculativeConfig
    from llmctl.runtime.scheduler.request import CompletionOutput as CompletionOutput
    from llmctl.runtime.scheduler.request import LoRARequest as LoRARequest
    from llmctl.runtime.scheduler.request import RequestOutput as RequestOutput
    from llmctl.runtime.scheduler.request import SamplingParams as SamplingParams

__version__ = "0.1.0"

_EXPORTS = {
    "api.handle": ("Delta", "FailedOutput", "RequestHandle"),
    "api.llm": ("LLM",),
    "recipes.build_options": ("BuildConfig",),
    "recipes.errors": ("GateError", "InputError", "LlmctlError"),
    "recipes.loader": ("load_recipe",),
    "recipes.lora_options": ("PeftCacheConfig",),
    "recipes.runtime_options": ("KvCacheConfig", "RuntimeConfig"),
    "recipes.scheduler_options": ("DynamicBatchConfig", "SchedulerConfig"),
    "recipes.schema": ("CalibrationConfig", "QuantizationConfig", "Recipe"),
    "recipes.speculative_options": ("LookaheadDecodingConfig", "NGramDecodingConfig", "SpeculativeConfig"),
    "runtime.scheduler.request": ("CompletionOutput", "LoRARequest", "RequestOutput", "SamplingParams"),
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"llmctl.{module}"), name)
    raise AttributeError(f"module 'llmctl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
