"""What a layer keeps between steps. Layers with equal specs share one manager and one allocation."""

import math
from dataclasses import dataclass
from typing import NamedTuple

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class PagedKV:
    """Keys and values, in blocks of the KV cache.

    The layer `L` reads `cache.L`, `window.L`, `slots.L`, `decodes.L` and `spans.L` from a step's state.
    `AttentionState` describes them.
    """

    num_heads: int
    """Of queries. They take no room, but settle how many tokens the attention kernel takes at once."""
    num_kv_heads: int
    head_dim: int
    window: int = 0
    """A token sees this many tokens, itself included. 0 is all of them."""
    sinks: int = 0
    """Behind a window, it also sees so many of the sequence's first tokens."""

    def bytes_per_token(self, item_bytes: int) -> int:
        return 2 * self.num_kv_heads * self.head_dim * item_bytes


class StateTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str | None = "float32"
    """None is the activations' type."""


@dataclass(frozen=True)
class RecurrentState:
    """A state of fixed size for each sequence, which every token rewrites.

    The layer `L` reads these from a step's state. The last two are int32.

    - `{name}.L` for each of `tensors`: `[slots, *shape]`, updated in place. Slot 0 is scratch, for padding.
    - `state_decodes.L`, `[decodes]`: the step's first rows each belong to another sequence, in these slots.
    - `state_chunks.L`, `[chunks, 4]`: the other sequences' first row, number of rows, number of rows to keep,
      and slot. The rows after the kept ones are drafts: they continue the state, but what is stored is the
      state before them. A chunk that only pads the step has no rows.

    A sequence whose first row has the position 0 starts from zeros, whatever its slot holds.
    """

    tensors: tuple[StateTensor, ...]

    def bytes_per_sequence(self, item_bytes: int) -> int:
        """`item_bytes` is the size of the activations' type."""
        return sum(
            math.prod(shape) * ITEM_BYTES.get(dtype or "", item_bytes) for _, shape, dtype in self.tensors
        )


CacheSpec = PagedKV | RecurrentState


def sees_everything(spec: CacheSpec) -> bool:
    """Whether a sequence holds a block for each of its tokens."""
    return isinstance(spec, PagedKV) and not spec.window
