"""What a start would allocate on a card, worked out by the runtime's own memory plan. No torch."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from llmctl.bench.cards import Card
from llmctl.bench.ceiling import Precision
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.cache_specs import ITEM_BYTES, CacheSpec, PagedKV
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.checkpoint.weight_sizes import weight_bytes
from llmctl.runtime.lora.layout import row_length
from llmctl.runtime.scheduler.cache_groups import group_layers
from llmctl.runtime.scheduler.headroom import Headroom, activation_values, counts_bytes
from llmctl.runtime.scheduler.memory_plan import Footprint, MemoryPlan
from llmctl.runtime.scheduler.speculation_checks import check_speculation, open_draft_model

CONTEXT_BYTES = 2**29
"""CUDA's context and its libraries."""
MOST_SEQUENCES = 2**20


@dataclass(frozen=True)
class Sizing:
    """Sizes are those of one rank, on a card of its own."""

    whole: Checkpoint
    """Only its config and its declared formats are read."""
    recipe: Recipe
    card: Card

    @cached_property
    def rank(self) -> Checkpoint:
        return self.whole.split(self.recipe.build.tensor_parallel_size)[-1]

    @cached_property
    def limits(self) -> Limits:
        return Limits.resolve(self.whole.config, self.recipe.build, self.recipe.runtime)

    @property
    def dtype(self) -> str:
        auto = self.whole.config.half_dtype if self.card.is_gpu else "float32"
        return auto if self.recipe.dtype == "auto" else self.recipe.dtype

    @property
    def fp8_cache(self) -> bool:
        return "fp8" in (self.whole.kv_cache, self.recipe.runtime.kv_cache_config.dtype)

    @cached_property
    def precision(self) -> Precision:
        item = ITEM_BYTES[self.dtype]
        return Precision(self.whole.storage, item, 1 if self.fp8_cache else item)

    @cached_property
    def groups(self) -> dict[CacheSpec, list[int]]:
        options = self.recipe.runtime.kv_cache_config
        return group_layers(self.rank.config.cache_specs, options, self.limits.max_seq_len)

    @cached_property
    def footprint(self) -> Footprint:
        item, layers = self.precision.plain_bytes, self.rank.config.layers
        adaptable = (gemm for layer in layers for gemm in layer.gemms.values() if gemm.adaptable)
        draft_weights, draft_token = self._drafter()
        return Footprint(
            weight_bytes(self.rank, item, on_gpu=self.card.is_gpu) + draft_weights,
            item,
            self.precision.kv_bytes,
            sum(map(row_length, layers)) * item,
            sum(len(gemm.widths) for gemm in adaptable),
            draft_token,
        )

    def _drafter(self) -> tuple[int, int]:
        """The bytes of a draft model's or an MTP head's weights, and those of its keys and values a token."""
        options, item = self.recipe.runtime, self.precision.plain_bytes
        check_speculation(self.whole.config, options, self.limits.max_seq_len)
        drafts, in_fp8 = options.speculative_config, options.kv_cache_config.dtype == "fp8"
        if drafts and drafts.speculative_model_dir:
            own = open_draft_model(drafts.speculative_model_dir, None)
            config, weights = own.config, weight_bytes(own, item, on_gpu=self.card.is_gpu)
            in_fp8 |= own.kv_cache == "fp8"
        elif drafts and drafts.decoding_type == "MTP":  # Most checkpoints leave it unquantized.
            config = self.rank.config.mtp_head()
            weights = (config.block_parameters + 2 * config.hidden_size**2) * item
        else:
            return 0, 0
        return weights, config.sequence_bytes(1, 1 if in_fp8 else item)

    def headroom(self, limits: Limits) -> Headroom:
        """A start on a GPU measures its activations, which this can only estimate."""
        config, total, weights = self.rank.config, self.card.memory_bytes, self.footprint.weights
        values = activation_values(config, limits)
        if not self.card.is_gpu:
            return Headroom.on_host(total, total - weights, values)
        counts, activations = counts_bytes(config, limits), values * self.precision.plain_bytes
        free = max(total - CONTEXT_BYTES - weights - counts - activations, 0)
        return Headroom(total, activations, free, counts)

    def memory_plan(self, limits: Limits | None = None) -> MemoryPlan | None:
        """None if nothing is left for the KV cache."""
        limits = limits or self.limits
        try:
            return MemoryPlan.make(
                self.groups, limits, self.recipe.runtime, self.footprint, self.headroom(limits)
            )
        except InputError:
            return None

    def max_sequences(self, length: int) -> int:
        """How many of this length could run together, if `max_batch_size` were set to that number."""

        def too_many(count: int) -> bool:
            plan = self.memory_plan(limits := replace(self.limits, max_batch_size=count))
            return plan is None or plan.sequences_held(length, limits) < count

        return bisect_left(range(1, MOST_SEQUENCES + 1), True, key=too_many)

    def cache_bytes_per_token(self) -> dict[str, int]:
        """For each window, over the attention layers that have it. `full` is no window."""
        sizes: dict[str, int] = {}
        for spec, layers in self.groups.items():
            if isinstance(spec, PagedKV):
                key, size = str(spec.window or "full"), spec.bytes_per_token(self.precision.kv_bytes)
                sizes[key] = sizes.get(key, 0) + len(layers) * size
        return sizes

    def state_bytes_per_sequence(self) -> int:
        return sum(
            len(layers) * spec.bytes_per_sequence(self.precision.plain_bytes)
            for spec, layers in self.groups.items()
            if not isinstance(spec, PagedKV)
        )

    def problem(self, length: int) -> str | None:
        """Why not even one sequence of this length could run, with the remedy."""
        if not self.card.runs_fp8 and ("fp8" in self.whole.algos or self.fp8_cache):
            return f"FP8 needs compute capability 8.9, which the {self.card.name} lacks; use 16 bits or INT4"
        plan = self.memory_plan()
        if plan and plan.sequences_held(length, self.limits):
            return None
        if plan:
            return (
                f"the KV cache, bound by {plan.bound}, holds no sequence of {length:,} tokens; "
                "allow it more memory, or use an FP8 KV cache"
            )
        weights, activations = self.footprint.weights, self.headroom(self.limits).activation_bytes
        remedy = "lower max_num_tokens, " * (weights < 0.95 * self.card.memory_bytes)
        return (
            f"{weights / 2**30:,.1f} GiB of weights and {activations / 2**30:,.1f} GiB of activations leave "
            f"nothing of {self.card.memory_bytes / 2**30:,.1f} GiB; {remedy}quantize, or use more ranks"
        )
