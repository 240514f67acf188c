"""Which adapters are on the device, and in which rows of its pool. It holds no tensors of its own."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from llmctl.recipes.errors import InputError
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.host.integers import cdiv

COLUMN_STEP = 64
"""The kernels read the table of columns in tiles of at most this many."""


DEFAULT_SHARE = 0.02
MOST_ADAPTERS = 256
"""Of the highest rank. A small model's share of the memory would hold thousands."""


class PagedAdapter(Protocol):
    """All that scheduling needs to know of an adapter."""

    @property
    def digest(self) -> bytes: ...

    @property
    def rank(self) -> int: ...


@dataclass(frozen=True)
class AdapterPlan:
    num_pages: int
    num_ranks: int
    reserved_bytes: int
    """0 if no adapter is expected: then the first takes this from what the KV cache has left."""

    @classmethod
    def make(
        cls, runtime: RuntimeConfig, rank_bytes: int, num_projections: int, free_bytes: int
    ) -> "AdapterPlan":
        options = runtime.peft_cache
        page = options.optimal_adapter_size
        one_adapter = cdiv(options.max_adapter_size, page)
        if options.num_device_module_layer:
            pages = options.num_device_module_layer * one_adapter // num_projections
        else:
            pages = int(free_bytes * (options.device_cache_percent or DEFAULT_SHARE)) // (page * rank_bytes)
            least = 0 if options.device_cache_percent else one_adapter
            pages = min(max(pages, least), MOST_ADAPTERS * one_adapter)
        return cls(pages, pages * page, pages * page * rank_bytes * runtime.expects_adapters)


def max_columns(options: RuntimeConfig) -> int:
    """The most ranks that one step's adapters have together."""
    return cdiv(options.loras_a_step * options.peft_cache.max_adapter_size, COLUMN_STEP) * COLUMN_STEP


@dataclass(slots=True)
class StepAdapters:
    """A step's adapters, side by side as one wide adapter of which each sequence uses its own columns."""

    owners: np.ndarray
    """Each sequence's adapter, numbered from 1. 0 is none."""
    columns: np.ndarray
    """`[columns, 2]`: each one's row in the pool, and its adapter's number."""
    loads: list[tuple[Any, np.ndarray]]
    """Adapters to copy into these rows first, in order."""

    @classmethod
    def unused(cls, count: int) -> "StepAdapters":
        return cls(np.zeros(count, np.int32), np.zeros((0, 2), np.int32), [])


class AdapterPages:
    """Row 0 of the pool belongs to nobody and holds zeros, for columns that only fill a tile."""

    def __init__(self, options: RuntimeConfig, num_pages: int) -> None:
        self._most, self._options = options.loras_a_step, options.peft_cache
        self._size, self._num_pages = self._options.optimal_adapter_size, num_pages
        self._free = list(range(num_pages))
        self._resident: OrderedDict[bytes, np.ndarray] = OrderedDict()
        """Each adapter's rows, the least recently used first."""
        self._users: Counter[bytes] = Counter()
        self._loads: list[tuple[Any, np.ndarray]] = []
        self.num_loads = 0

    def require_fit(self, adapter: PagedAdapter) -> None:
        if adapter.rank > self._options.max_adapter_size:
            raise InputError(
                f"the adapter has rank {adapter.rank}, but runtime.peft_cache_config.max_adapter_size is "
                f"{self._options.max_adapter_size}; raise it"
            )
        if self._pages(adapter.rank) > self._num_pages:
            key = (
                "num_device_module_layer" if self._options.num_device_module_layer else "device_cache_percent"
            )
            raise InputError(
                f"the adapter has rank {adapter.rank}, but the device's cache holds "
                f"{self._num_pages * self._size} ranks; raise runtime.peft_cache_config.{key}"
            )

    def has_room(self, adapter: PagedAdapter) -> bool:
        """Whether a sequence with this adapter can join those that run."""
        if adapter.digest in self._users:
            return True
        held = sum(self._pages(len(self._resident[digest])) for digest in self._users)
        return len(self._users) < self._most and held + self._pages(adapter.rank) <= self._num_pages

    def acquire(self, adapter: PagedAdapter) -> None:
        self._users[adapter.digest] += 1
        if adapter.digest in self._resident:
            return
        needed = self._pages(adapter.rank)
        while len(self._free) < needed:
            idle = next(digest for digest in self._resident if digest not in self._users)
            self._free += ((self._resident.pop(idle)[:: self._size] - 1) // self._size).tolist()
        pages = np.array([self._free.pop() for _ in range(needed)])
        rows = (1 + pages[:, None] * self._size + np.arange(self._size)).ravel()[: adapter.rank]
        self._resident[adapter.digest] = rows
        self._loads.append((adapter, rows))
        self.num_loads += 1

    def release(self, adapter: PagedAdapter) -> None:
        self._users[adapter.digest] -= 1
        if not self._users[adapter.digest]:
            del self._users[adapter.digest]
            self._resident.move_to_end(adapter.digest)

    @property
    def in_use(self) -> bool:
        return bool(self._users)

    def describe(self, adapters: Sequence[PagedAdapter | None]) -> StepAdapters | None:
        """For a step whose sequences have these adapters. Loads wait for a step that has any."""
        numbers: dict[bytes, int] = {}
        owners = [numbers.setdefault(each.digest, len(numbers) + 1) if each else 0 for each in adapters]
        if not numbers:
            return None
        rows = [self._resident[digest] for digest in numbers]
        columns = np.column_stack([np.concatenate(rows), np.repeat([*numbers.values()], [*map(len, rows)])])
        loads, self._loads = self._loads, []
        return StepAdapters(np.array(owners), columns, loads)

    def _pages(self, rank: int) -> int:
        return cdiv(rank, self._size)
