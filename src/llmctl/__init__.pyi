# What `llmctl` exports. Type checkers read this file, and so does __init__.py.

from .api.compat.configs import BuildConfig as BuildConfig
from .api.compat.configs import CalibConfig as CalibConfig
from .api.compat.configs import CapacitySchedulerPolicy as CapacitySchedulerPolicy
from .api.compat.configs import ContextChunkingPolicy as ContextChunkingPolicy
from .api.compat.configs import CudaGraphConfig as CudaGraphConfig
from .api.compat.configs import KvCacheConfig as KvCacheConfig
from .api.compat.configs import LoraConfig as LoraConfig
from .api.compat.configs import MoeConfig as MoeConfig
from .api.compat.configs import NGramDecodingConfig as NGramDecodingConfig
from .api.compat.configs import PeftCacheConfig as PeftCacheConfig
from .api.compat.configs import PyTorchConfig as PyTorchConfig
from .api.compat.configs import QuantConfig as QuantConfig
from .api.compat.configs import SchedulerConfig as SchedulerConfig
from .api.compat.configs import TorchCompileConfig as TorchCompileConfig
from .api.compat.llm_args import LlmArgs as LlmArgs
from .api.compat.llm_args import TorchLlmArgs as TorchLlmArgs
from .api.compat.llm_args import TrtLlmArgs as TrtLlmArgs
from .api.compat.llm_args import update_llm_args_with_extra_dict as update_llm_args_with_extra_dict
from .api.compat.loading import load_recipe as load_recipe
from .api.compat.quantization import QuantAlgo as QuantAlgo
from .api.compat.sampling import SamplingParams as SamplingParams
from .api.handle import Delta as Delta
from .api.handle import FailedOutput as FailedOutput
from .api.handle import RequestHandle as RequestHandle
from .api.llm import LLM as LLM
from .api.planning import plan as plan
from .recipes.errors import GateError as GateError
from .recipes.errors import InputError as InputError
from .recipes.errors import LlmctlError as LlmctlError
from .recipes.runtime_options import RuntimeConfig as RuntimeConfig
from .recipes.scheduler_options import DynamicBatchConfig as DynamicBatchConfig
from .recipes.schema import CalibrationConfig as CalibrationConfig
from .recipes.schema import QuantizationConfig as QuantizationConfig
from .recipes.schema import Recipe as Recipe
from .recipes.speculative_options import LookaheadDecodingConfig as LookaheadDecodingConfig
from .recipes.speculative_options import SpeculativeConfig as SpeculativeConfig
from .runtime.scheduler.request import CompletionOutput as CompletionOutput
from .runtime.scheduler.request import LoRARequest as LoRARequest
from .runtime.scheduler.request import RequestOutput as RequestOutput
from .runtime.text.guided import GuidedDecodingParams as GuidedDecodingParams

__version__: str
