"""A recipe's `runtime` section. The names are TensorRT-LLM's, so that its option files can be pasted in."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from llmctl.recipes.section import Section


class KvCacheConfig(Section):
    """The paged cache of keys and values."""

    enable_block_reuse: bool = True
    """Reuse the cached blocks of a prompt's prefix, evicting the least recently used."""
    free_gpu_memory_fraction: float = Field(0.9, gt=0, le=1)
    """The share of the memory left after weights and activations that the cache may take."""
    max_tokens: PositiveInt | None = None
    """The most tokens that the cache holds. The smaller of this and the memory fraction wins."""
    dtype: Literal["auto", "fp8"] = "auto"
    """`auto` follows the checkpoint. `fp8` on a checkpoint without cache scales uses scales of 1."""


class RuntimeConfig(Section):
    """How an engine is run. Changing one of these rebuilds nothing."""

    max_batch_size: PositiveInt | None = None
    """Run with a lower limit than `build.max_batch_size`."""
    max_num_tokens: PositiveInt | None = None
    """Run with a lower limit than `build.max_num_tokens`."""
    max_seq_len: PositiveInt | None = None
    """Run with a lower limit than `build.max_seq_len`."""
    enable_chunked_prefill: bool = True
    """Split prompts over steps. Without it, a prompt longer than `max_num_tokens` is refused."""
    disable_overlap_scheduler: bool = False
    """Read each step's tokens before launching the next step."""
    use_cuda_graph: bool = True
    """On a GPU, replay decode steps as CUDA graphs."""
    cuda_graph_padding_enabled: bool = True
    """Pad a batch up to the next captured size. Without it, other sizes run without a graph."""
    cuda_graph_batch_sizes: list[PositiveInt] | None = Field(None, min_length=1)
    """The batch sizes to capture."""
    cuda_graph_max_batch_size: PositiveInt | None = None
    """The largest batch to capture, from which the sizes are generated. Default: the batch limit, to 1024."""
    torch_compile: bool = False
    """On the `torch` back end, let `torch.compile` fuse norms and activations, in place of our kernels."""
    kv_cache_config: KvCacheConfig = Field(default_factory=lambda: KvCacheConfig.from_dict({}))

    @model_validator(mode="after")
    def _graph_sizes_agree(self) -> Self:
        sizes, largest = self.cuda_graph_batch_sizes, self.cuda_graph_max_batch_size
        if sizes and largest and sorted(set(sizes)) != self._generated_graph_sizes(largest):
            raise ValueError(
                f"cuda_graph_batch_sizes is not the list that cuda_graph_max_batch_size {largest} generates "
                f"({self._generated_graph_sizes(largest)}); give only one of the two"
            )
        return self

    def graph_batch_sizes(self, max_batch_size: int) -> list[int]:
        """The batch sizes to capture as CUDA graphs, ascending, under the given batch limit."""
        if not self.use_cuda_graph:
            return []
        if self.cuda_graph_batch_sizes:
            return sorted({min(size, max_batch_size) for size in self.cuda_graph_batch_sizes})
        return self._generated_graph_sizes(min(self.cuda_graph_max_batch_size or 1024, max_batch_size))

    def _generated_graph_sizes(self, largest: int) -> list[int]:
        small = [1, 2, 4] if self.cuda_graph_padding_enabled else range(1, 32)
        sizes = {*small, *range(8, 129, 8), *range(192, largest, 64), largest}
        return sorted(size for size in sizes if size <= largest)
