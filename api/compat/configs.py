"""TensorRT-LLM's option classes. A field has llmctl's default, and the class's table lists its other keys."""

from enum import StrEnum
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from llmctl.api.compat import quantization, sections
from llmctl.api.compat.options import Options
from llmctl.api.compat.quantization import QuantAlgo
from llmctl.recipes import (
    build_options,
    lora_options,
    runtime_options,
    scheduler_options,
    speculative_options,
)


class CapacitySchedulerPolicy(StrEnum):
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"
    MAX_UTILIZATION = "MAX_UTILIZATION"
    STATIC_BATCH = "STATIC_BATCH"


class ContextChunkingPolicy(StrEnum):
    FIRST_COME_FIRST_SERVED = "FIRST_COME_FIRST_SERVED"
    EQUAL_PROGRESS = "EQUAL_PROGRESS"


class PluginConfig(Options, build_options.PluginConfig):
    """Which GEMMs run in our kernels, between TensorRT's plans."""

    TABLE, SECTION = sections.PLUGIN_CONFIG, build_options.PluginConfig


class BuildConfig(Options, build_options.BuildConfig):
    """The limits and the GPUs that an engine is built for."""

    TABLE, SECTION = sections.BUILD_CONFIG, build_options.BuildConfig

    plugin_config: PluginConfig = Field(default_factory=PluginConfig)


class KvCacheConfig(Options, runtime_options.KvCacheConfig):
    """The paged KV cache."""

    TABLE, SECTION = sections.KV_CACHE_CONFIG, runtime_options.KvCacheConfig


class SchedulerConfig(Options, scheduler_options.SchedulerConfig):
    """Who runs in each step."""

    TABLE, SECTION = sections.SCHEDULER_CONFIG, scheduler_options.SchedulerConfig


class PeftCacheConfig(Options, lora_options.PeftCacheConfig):
    """Where LoRA adapters are kept."""

    TABLE, SECTION = sections.PEFT_CACHE_CONFIG, lora_options.PeftCacheConfig


class NGramDecodingConfig(Options, speculative_options.NGramDecodingConfig):
    """Speculation that copies its guesses from the text so far."""

    TABLE, SECTION = sections.SPECULATIVE_CONFIG, speculative_options.NGramDecodingConfig


class DraftTargetDecodingConfig(Options, speculative_options.DraftTargetDecodingConfig):
    """Speculation with a smaller model that has the same tokenizer."""

    TABLE, SECTION = sections.SPECULATIVE_CONFIG, speculative_options.DraftTargetDecodingConfig


class MTPDecodingConfig(Options, speculative_options.MTPDecodingConfig):
    """Speculation with the model's own multi-token prediction head."""

    TABLE, SECTION = sections.SPECULATIVE_CONFIG, speculative_options.MTPDecodingConfig


class QuantConfig(Options):
    """What to quantize. By default, nothing."""

    TABLE = quantization.QUANT_CONFIG

    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None
    group_size: PositiveInt | None = None
    """For `W4A16_AWQ`. Default: the largest of 128, 64 and 32 that divides the model's widths."""
    exclude_modules: list[str] | None = None

    def __init__(
        self, quant_algo: str | None = None, kv_cache_quant_algo: str | None = None, **keys: Any
    ) -> None:
        """The two algos may also be given without their names."""
        algos = {"quant_algo": quant_algo, "kv_cache_quant_algo": kv_cache_quant_algo}
        super().__init__(**algos, **keys)


class CalibConfig(Options):
    """The text on which activations are measured."""

    TABLE = quantization.CALIB_CONFIG

    calib_dataset: str = "cnn_dailymail"
    calib_batches: PositiveInt = 512
    """If neither this nor the next is given, `quantization.calibration.samples` is `auto`."""
    calib_batch_size: PositiveInt = 1
    calib_max_seq_length: PositiveInt = 512


class LoraConfig(Options):
    """Makes an engine ready for LoRA adapters."""

    TABLE = sections.LORA_CONFIG

    max_lora_rank: PositiveInt = 64
    max_loras: PositiveInt | None = None


class MoeConfig(Options):
    """Chooses among TensorRT-LLM's kernels for experts, so each of its keys gets a note."""

    TABLE = sections.MOE_CONFIG


class ExtendedRuntimePerfKnobConfig(Options):
    """`cuda_graph_mode` is `runtime.use_cuda_graph`. Each other key gets a note."""

    TABLE = sections.PERF_KNOB_CONFIG


class TorchCompileConfig(Options):
    """Turns `runtime.torch_compile` on. Each of its keys gets a note."""

    TABLE = sections.TORCH_COMPILE_CONFIG


def graph_sizes(sizes: list[int] | None, largest: int, padding: bool) -> tuple[list[int] | None, int]:
    """The list and its maximum, from whichever is given."""
    if sizes or not 0 < largest <= 2**20:
        return sizes, max(sizes or [largest])
    return runtime_options.generated_graph_sizes(largest, padding), largest


class CudaGraphConfig(Options):
    """The batch sizes to replay as CUDA graphs. The list and the maximum are filled in from each other."""

    TABLE = sections.CUDA_GRAPH_CONFIG

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0
    enable_padding: bool = True

    _generate_cuda_graph_batch_sizes = staticmethod(runtime_options.generated_graph_sizes)

    def _complete(self) -> None:
        sizes, largest = graph_sizes(self.batch_sizes, self.max_batch_size, self.enable_padding)
        self._derive(batch_sizes=sizes, max_batch_size=largest)


class PyTorchConfig(Options):
    """The settings of TensorRT-LLM 0.20's PyTorch back end, which its later releases take as keywords."""

    TABLE = sections.PYTORCH_CONFIG

    use_cuda_graph: bool = True
    cuda_graph_batch_sizes: list[PositiveInt] | None = None
    cuda_graph_max_batch_size: NonNegativeInt = 0
    cuda_graph_padding_enabled: bool = True
    disable_overlap_scheduler: bool = False
    torch_compile_enabled: bool = False
    kv_cache_dtype: str = "auto"

    _generate_cuda_graph_batch_sizes = staticmethod(runtime_options.generated_graph_sizes)

    def _complete(self) -> None:
        sizes, largest = graph_sizes(
            self.cuda_graph_batch_sizes, self.cuda_graph_max_batch_size, self.cuda_graph_padding_enabled
        )
        self._derive(cuda_graph_batch_sizes=sizes, cuda_graph_max_batch_size=largest)
