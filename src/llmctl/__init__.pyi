# What `llmctl` exports. Type checkers read this file, and so does __init__.py.

from .api.handle import Delta as Delta
from .api.handle import FailedOutput as FailedOutput
from .api.handle import RequestHandle as RequestHandle
from .api.llm import LLM as LLM
from .api.planning import plan as plan
from .recipes.build_options import BuildConfig as BuildConfig
from .recipes.errors import GateError as GateError
from .recipes.errors import InputError as InputError
from .recipes.errors import LlmctlError as LlmctlError
from .recipes.loader import load_recipe as load_recipe
from .recipes.lora_options import PeftCacheConfig as PeftCacheConfig
from .recipes.runtime_options import KvCacheConfig as KvCacheConfig
from .recipes.runtime_options import RuntimeConfig as RuntimeConfig
from .recipes.scheduler_options import DynamicBatchConfig as DynamicBatchConfig
from .recipes.scheduler_options import SchedulerConfig as SchedulerConfig
from .recipes.schema import CalibrationConfig as CalibrationConfig
from .recipes.schema import QuantizationConfig as QuantizationConfig
from .recipes.schema import Recipe as Recipe
from .recipes.speculative_options import LookaheadDecodingConfig as LookaheadDecodingConfig
from .recipes.speculative_options import NGramDecodingConfig as NGramDecodingConfig
from .recipes.speculative_options import SpeculativeConfig as SpeculativeConfig
from .runtime.scheduler.params import SamplingParams as SamplingParams
from .runtime.scheduler.request import CompletionOutput as CompletionOutput
from .runtime.scheduler.request import LoRARequest as LoRARequest
from .runtime.scheduler.request import RequestOutput as RequestOutput
from .runtime.text.guided import GuidedDecodingParams as GuidedDecodingParams

__version__: str
