"""The memory plan: how large the KV cache, with its recurrent states, can and need be."""

from dataclasses import dataclass

from llmctl.recipes.errors import InputError
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.cache_specs import CacheSpec, PagedKV, RecurrentState, sees_everything
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.adapter_pages import AdapterPlan
from llmctl.runtime.scheduler.headroom import Headroom

SNAPSHOTS_A_SEQUENCE = 2
"""Of a recurrent state: one near its prompt's end, and one near its output's."""


@dataclass(frozen=True)
class Footprint:
    """The sizes that follow from a model and its types, in bytes."""

    weights: int
    activation_item: int
    kv_item: int
    adapter_rank: int
    """One rank of an adapter on every projection."""
    num_projections: int
    draft_token: int = 0
    """A drafter's keys and values. They lie in blocks with the ids of the model's own."""


@dataclass(frozen=True)
class GroupPlan:
    """The blocks of the layers that share a spec. A block of recurrent layers is one sequence's state."""

    spec: CacheSpec
    layers: list[int]
    block_bytes: int
    num_blocks: int
    """Includes the padding block."""
    num_host_blocks: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    device_bytes: int
    weight_bytes: int
    activation_bytes: int
    tokens_per_block: int
    groups: list[GroupPlan]
    bound: str
    """What kept the KV cache from being larger."""
    adapters: AdapterPlan

    @classmethod
    def make(
        cls,
        groups: dict[CacheSpec, list[int]],
        limits: Limits,
        runtime: RuntimeConfig,
        sizes: Footprint,
        room: Headroom,
    ) -> "MemoryPlan":
        """Recurrent states and attention layers are each sure of half the memory, and take what the other
        leaves. Within its kind, each group gets the same share of what the limits could use of it.

        Beside a long `max_seq_len`, that share would let layers with a window cap the batch. So they are
        sure of what a full batch needs, up to half, if the others keep room for the longest sequence.
        """
        options, bound = runtime.kv_cache_config, "max_batch_size x max_seq_len"
        block_bytes = {
            spec: len(layers) * _block_bytes(spec, limits, sizes) for spec, layers in groups.items()
        }
        if sizes.draft_token:
            block_bytes[next(filter(sees_everything, groups))] += sizes.draft_token * limits.tokens_per_block
        paged = {spec: _usable_blocks(spec, limits) for spec in groups if isinstance(spec, PagedKV)}
        if options.max_tokens and (asked := limits.blocks_for(options.max_tokens)) < max(
            paged.values(), default=0
        ):
            paged, bound = {spec: min(count, asked) for spec, count in paged.items()}, "max_tokens"
        slots = limits.max_batch_size * (1 + SNAPSHOTS_A_SEQUENCE * options.enable_block_reuse)
        states = {spec: slots for spec in groups if isinstance(spec, RecurrentState)}

        def total(blocks: dict) -> int:
            return sum(count * block_bytes[spec] for spec, count in blocks.items())

        def within(budget: int, blocks: dict) -> dict:
            wanted = total(blocks)
            return {spec: count * min(budget, wanted) // wanted for spec, count in blocks.items()}

        adapters = AdapterPlan.make(runtime, sizes.adapter_rank, sizes.num_projections, room.free_bytes)
        budget = room.share(options.free_gpu_memory_fraction, adapters.reserved_bytes)
        share = "kv_cache_config.free_gpu_memory_fraction"
        if runtime.gpu_memory_utilization:
            taken = sizes.weights + room.activation_bytes + adapters.reserved_bytes
            if (allowed := int(room.total_bytes * runtime.gpu_memory_utilization) - taken) < budget:
                budget, share = allowed, "gpu_memory_utilization"
        budget -= sum(block_bytes.values())  # The padding blocks.
        if budget < total(paged) + total(states):
            bound = share.removeprefix("kv_cache_config.")
        blocks = within(max(budget // 2, budget - total(paged)), states)
        left = budget - total(blocks)
        blocks |= within(left, paged)
        longest = {spec: limits.blocks_for(limits.max_seq_len) for spec in filter(sees_everything, paged)}
        steady = {
            spec: min(count, limits.max_batch_size * _held_blocks(spec, limits.max_seq_len, limits))
            for spec, count in paged.items()
            if spec.window
        }
        sure = within(min(left // 2, left - total(longest)), steady)
        windows = {spec: max(count, blocks[spec]) for spec, count in sure.items()}
        blocks |= windows | within(left - total(windows), {spec: paged[spec] for spec in longest})
        if min(blocks.values()) < 1:
            raise InputError(
                f"no memory is left for the KV cache after {size_text(sizes.weights)} of weights and "
                f"{size_text(room.activation_bytes)} of activations; lower runtime.max_num_tokens or "
                f"runtime.max_batch_size, or raise runtime.{share}"
            )
        kinds = [dict.fromkeys(kind, 1) for kind in (paged, states) if kind]
        host_bytes = (options.host_cache_size or 0) // len(kinds) if options.onboard_blocks else 0
        on_host = {spec: host_bytes // total(kind) for kind in kinds for spec in kind}
        plans = [
            GroupPlan(spec, groups[spec], block_bytes[spec], blocks[spec] + 1, on_host[spec])
            for spec in groups
        ]
        return cls(
            room.total_bytes,
            sizes.weights,
            room.activation_bytes,
            limits.tokens_per_block,
            plans,
            bound,
            adapters,
        )

    @property
    def cache_tokens(self) -> int:
        """The tokens that the largest group of attention layers holds."""
        counts = [group.num_blocks - 1 for group in self.groups if isinstance(group.spec, PagedKV)]
        return max(counts, default=0) * self.tokens_per_block

    @property
    def draft_group(self) -> int:
        """The group whose block ids a drafter uses too."""
        return [sees_everything(group.spec) for group in self.groups].index(True)

    @property
    def cache_bytes(self) -> int:
        return sum(group.num_blocks * group.block_bytes for group in self.groups)

    def sequences_held(self, length: int, limits: Limits) -> int:
        """How many sequences of this length it has room for."""
        return min(
            (group.num_blocks - 1)
            // (_held_blocks(group.spec, length, limits) if isinstance(group.spec, PagedKV) else 1)
            for group in self.groups
        )

    @property
    def capacity(self) -> str:
        """What it holds, in words."""
        states = [group.num_blocks - 1 for group in self.groups if isinstance(group.spec, RecurrentState)]
        parts = [f"{self.cache_tokens}"] * bool(self.cache_tokens)
        return " and ".join(parts + ([f"the recurrent states of {min(states)} sequences"] if states else []))

    def __str__(self) -> str:
        size, ranks = self.adapters.reserved_bytes, self.adapters.num_ranks
        adapters = f"adapters {size_text(size)} for {ranks:,} ranks, " if size else ""
        return (
            f"weights {size_text(self.weight_bytes)}, activations {size_text(self.activation_bytes)}, "
            f"{adapters}KV cache {size_text(self.cache_bytes)} of {size_text(self.device_bytes)} "
            f"(bound by {self.bound}): "
        ) + "; ".join(map(self._describe, self.groups))

    def _describe(self, group: GroupPlan) -> str:
        on_host = f", and {group.num_host_blocks:,} on the host," if group.num_host_blocks else ""
        count, size, layers = (
            f"{group.num_blocks:,}",
            self.tokens_per_block,
            f"for {len(group.layers)} layers",
        )
        if isinstance(group.spec, RecurrentState):
            return f"{count} recurrent states{on_host} at {size_text(group.block_bytes)} a sequence {layers}"
        window = f" with a window of {group.spec.window}" if group.spec.window else ""
        a_token = size_text(group.block_bytes / size)
        return f"{count} blocks of {size} tokens{on_host} at {a_token} a token {layers}{window}"


def most_blocks(spec: PagedKV, length: int, chunk: int, limits: Limits) -> int:
    """The most that a sequence holds at once on its way to `length`, at `chunk` tokens a step."""
    blocks = limits.blocks_for(length)
    if not spec.window:
        return blocks
    # The window straddles one more block, and a decode frees blocks only when it takes one.
    return min(blocks, limits.blocks_for(spec.sinks) + limits.blocks_for(spec.window + chunk) + 2)


def _held_blocks(spec: PagedKV, length: int, limits: Limits) -> int:
    """What a decoding sequence holds or has reserved."""
    return min(limits.blocks_for(length), most_blocks(spec, length, 1, limits) + 1)


def _block_bytes(spec: CacheSpec, limits: Limits, sizes: Footprint) -> int:
    if isinstance(spec, PagedKV):
        return spec.bytes_per_token(sizes.kv_item) * limits.tokens_per_block
    return spec.bytes_per_sequence(sizes.activation_item)


def _usable_blocks(spec: PagedKV, limits: Limits) -> int:
    """What a full batch may have reserved. Behind a window that is, for each sequence, a spare window too."""
    whole, steady = limits.blocks_for(limits.max_seq_len), most_blocks(spec, limits.max_seq_len, 1, limits)
    prefilling = most_blocks(spec, limits.max_seq_len, limits.max_num_tokens, limits)
    return limits.max_batch_size * min(whole, 2 * steady) + (2 * prefilling if steady < whole else 0)


def size_text(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count / 2**10:.2f} KiB"
