"""A recipe's `runtime` section. The names are TensorRT-LLM's, so that its option files can be pasted in."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from llmctl.recipes.lora_options import PeftCacheConfig
from llmctl.recipes.scheduler_options import SchedulerConfig
from llmctl.recipes.section import Section
from llmctl.recipes.speculative_options import SpeculativeConfig

CUDA_GRAPH_CONFIG = {
    "enable_padding": "cuda_graph_padding_enabled",
    "batch_sizes": "cuda_graph_batch_sizes",
    "max_batch_size": "cuda_graph_max_batch_size",
}
"""TensorRT-LLM 1.0 moved these keys into a section, `cuda_graph_config`."""


class KvCacheConfig(Section):
    """The paged KV cache."""

    enable_block_reuse: bool = True
    """Reuse the cached blocks of a prompt's prefix, evicting the least recently used."""
    enable_partial_reuse: bool = True
    """Also reuse the matching start of a block."""
    copy_on_partial_reuse: bool = True
    """Copy a partly matching block. Without this it is taken over, and only if no request is using it."""
    free_gpu_memory_fraction: float = Field(0.9, gt=0, le=1)
    """The share of the memory left after weights and activations that the KV cache may take."""
    max_tokens: PositiveInt | None = None
    """The most tokens that the KV cache holds. The smaller of this and the memory fraction wins."""
    dtype: Literal["auto", "fp8"] = "auto"
    """`auto` follows the checkpoint. `fp8` on a checkpoint without KV cache scales uses scales of 1."""
    host_cache_size: NonNegativeInt | None = None
    """Bytes of pinned host memory, to which evicted blocks go."""
    onboard_blocks: bool = True
    """Bring blocks back from the host on a hit. Without this they are of no use, so none is sent there."""
    secondary_offload_min_priority: int = Field(30, ge=0, le=100)
    """Evicted blocks of a lower priority are dropped. A request's `cache_priority` is 35 by default."""
    event_buffer_max_size: NonNegativeInt = 0
    """How many KV cache events to keep for `LLM.get_kv_cache_events`."""
    max_attention_window: list[PositiveInt] | None = Field(None, min_length=1)
    """How many tokens a layer sees. The list repeats over the attention layers. It changes the output."""
    sink_token_length: NonNegativeInt | None = None
    """Layers that `max_attention_window` shortens also keep seeing this many first tokens."""
    cross_kv_cache_fraction: float | None = Field(None, gt=0, le=1)
    """For encoder-decoder models, which llmctl does not run. It has no effect, and gets a warning."""

    def idle_keys(self) -> dict[str, str]:
        """The keys that are set but can have no effect, with the reason."""
        reasons = {"cross_kv_cache_fraction": "it is for encoder-decoder models, which llmctl does not run"}
        if not self.max_attention_window:
            reasons["sink_token_length"] = "it needs max_attention_window"
        if not (self.host_cache_size and self.onboard_blocks):
            reasons["secondary_offload_min_priority"] = "no blocks go to the host"
        if not self.onboard_blocks:
            reasons["host_cache_size"] = "onboard_blocks is off"
        if not self.host_cache_size:
            reasons["onboard_blocks"] = "it needs host_cache_size"
        if not self.enable_partial_reuse:
            reasons["copy_on_partial_reuse"] = "enable_partial_reuse is off"
        if not self.enable_block_reuse:
            reuse = ("enable_partial_reuse", "copy_on_partial_reuse", "event_buffer_max_size")
            offload = ("host_cache_size", "onboard_blocks", "secondary_offload_min_priority")
            reasons |= dict.fromkeys((*reuse, *offload), "enable_block_reuse is off")
        return self.changed(reasons)


class RuntimeConfig(Section):
    """How an engine is run. Changing one of these rebuilds nothing."""

    max_batch_size: PositiveInt | None = None
    """Run with a lower limit than `build.max_batch_size`."""
    max_num_tokens: PositiveInt | None = None
    """Run with a lower limit than `build.max_num_tokens`."""
    max_seq_len: PositiveInt | None = None
    """Run with a lower limit than `build.max_seq_len`."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The share of the device's whole memory that weights, activations and caches may take together."""
    seed: int | None = None
    """Makes the samples of requests without a seed repeatable, if they come in the same order."""
    enable_chunked_prefill: bool = True
    """Split prompts over steps. Without it, a prompt longer than `max_num_tokens` is refused."""
    disable_overlap_scheduler: bool = False
    """Read each step's tokens before launching the next step."""
    use_cuda_graph: bool = True
    """On a GPU, replay small steps as CUDA graphs. This and the next three may be written as a section,
    `cuda_graph_config: {enable_padding, batch_sizes, max_batch_size}`; `null` there means no graphs."""
    cuda_graph_padding_enabled: bool = True
    """Pad a batch up to the next captured size. Without it, other sizes run without a graph."""
    cuda_graph_batch_sizes: list[PositiveInt] | None = Field(None, min_length=1)
    """The batch sizes to capture."""
    cuda_graph_max_batch_size: PositiveInt | None = None
    """The largest batch to capture. Default: the batch limit, to 1024, or to 2048 with `tensorrt`."""
    torch_compile: bool = False
    """On the `torch` back end, let `torch.compile` fuse norms and activations, in place of our kernels."""
    kv_cache_config: KvCacheConfig = Field(default_factory=lambda: KvCacheConfig.from_dict({}))
    scheduler_config: SchedulerConfig = Field(default_factory=SchedulerConfig)
    speculative_config: SpeculativeConfig | None = None
    """Absent: no speculation."""
    max_loras: PositiveInt | None = None
    """The most different adapters in one batch. Default: 8. With this or the next key, the start prepares
    for adapters; without, the first request that has one does."""
    peft_cache_config: PeftCacheConfig | None = None

    @property
    def expects_adapters(self) -> bool:
        return self.max_loras is not None or self.peft_cache_config is not None

    @property
    def loras_a_step(self) -> int:
        return self.max_loras or 8

    @property
    def peft_cache(self) -> PeftCacheConfig:
        return self.peft_cache_config or PeftCacheConfig.from_dict({})

    @model_validator(mode="before")
    @classmethod
    def _graph_keys_as_a_section(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "cuda_graph_config" not in values:
            return values
        values = dict(values)
        section = values.pop("cuda_graph_config")
        if section is None:
            flat = {"use_cuda_graph": False}
        elif isinstance(section, dict) and section.keys() <= CUDA_GRAPH_CONFIG.keys():
            flat = {CUDA_GRAPH_CONFIG[key]: value for key, value in section.items()}
        else:
            raise ValueError(f"cuda_graph_config takes only {', '.join(CUDA_GRAPH_CONFIG)}, not {section!r}")
        if flat.get("cuda_graph_max_batch_size") == 0:  # There, 0 means that it is not set.
            del flat["cuda_graph_max_batch_size"]
        for key, value in flat.items():
            if values.setdefault(key, value) != value:
                raise ValueError(f"cuda_graph_config and {key} disagree; give only one")
        return values

    @model_validator(mode="after")
    def _graph_sizes_agree(self) -> Self:
        sizes, largest = self.cuda_graph_batch_sizes, self.cuda_graph_max_batch_size
        if sizes and largest and max(sizes) != largest:
            raise ValueError(
                f"cuda_graph_max_batch_size is {largest}, but the largest of cuda_graph_batch_sizes is "
                f"{max(sizes)}; give only one of the two"
            )
        return self

    def idle_keys(self, on_gpu: bool) -> dict[str, str]:
        """The dotted keys that are set but can have no effect, with the reason."""
        idle = {f"kv_cache_config.{key}": why for key, why in self.kv_cache_config.idle_keys().items()}
        idle |= {f"peft_cache_config.{key}": why for key, why in self.peft_cache.idle_keys().items()}
        if not (on_gpu and self.use_cuda_graph):
            why = "use_cuda_graph is off" if on_gpu else "there is no GPU"
            idle |= self.changed(dict.fromkeys(CUDA_GRAPH_CONFIG.values(), why))
        tuning = self.scheduler_config.dynamic_batch_config
        if not (tuning.enable_batch_size_tuning or tuning.enable_max_num_tokens_tuning):
            unused = tuning.changed({"dynamic_batch_moving_average_window": "neither tuning is on"})
            idle |= {f"scheduler_config.dynamic_batch_config.{key}": why for key, why in unused.items()}
        if not self.enable_chunked_prefill:
            scheduler, why = self.scheduler_config, "enable_chunked_prefill is off"
            if scheduler.context_chunking_policy == "EQUAL_PROGRESS":
                idle["scheduler_config.context_chunking_policy"] = why
            if tuning.enable_max_num_tokens_tuning:
                idle["scheduler_config.dynamic_batch_config.enable_max_num_tokens_tuning"] = why
        return idle

    def graph_batch_sizes(self, max_batch_size: int, backend: str = "torch") -> list[int]:
        """The batch sizes to capture as CUDA graphs, ascending, under the given batch limit."""
        if not self.use_cuda_graph:
            return []
        if self.cuda_graph_batch_sizes:
            return sorted({min(size, max_batch_size) for size in self.cuda_graph_batch_sizes})
        # Larger graphs take memory from the KV cache, and only plans are still slow to launch at that size.
        default = 2048 if backend == "tensorrt" else 1024
        largest = min(self.cuda_graph_max_batch_size or default, max_batch_size)
        return generated_graph_sizes(largest, self.cuda_graph_padding_enabled)


def generated_graph_sizes(largest: int, padding: bool) -> list[int]:
    small = [1, 2, 4] if padding else range(1, 32)
    sizes = {*small, *range(8, 129, 8), *range(192, 1025, 64), *range(1152, largest, 128), largest}
    return sorted(size for size in sizes if size <= largest)
