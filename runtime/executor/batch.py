"""Turns a step into the tensors that a back end reads, through one upload."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.backends.base import Setup
from llmctl.runtime.executor.block_pool import PADDING_BLOCK
from llmctl.runtime.executor.cache import allocate_cache, constant_state
from llmctl.runtime.executor.sampler import SETTINGS
from llmctl.runtime.executor.step import Step


class Shape(NamedTuple):
    """A step's sizes, padding included. They alone settle where each input lies, as a CUDA graph needs."""

    tokens: int
    draws: int
    decodes: int
    spans: int = 0
    scored_rows: int = 0

    def layout(self, offset: int) -> dict[str, slice]:
        sizes = {
            "literals": self.tokens,
            "sources": self.tokens,
            "positions": self.tokens,
            "slots": self.tokens,
            "decodes": self.decodes,
            "spans": 4 * self.spans,
            "sample_rows": self.draws + self.scored_rows,
            "settings": 8 * self.draws,
        }
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = list(accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=offset))
        layout = {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
        return {**layout, "blocks": slice(starts[-1], None)}


class Inputs:
    """One int32 buffer on the device: the last step's draws, then the next step's description."""

    def __init__(self, setup: Setup) -> None:
        limits, self._block_size = setup.limits, setup.limits.tokens_per_block
        self._span = _span_limit(setup)
        self._offset = 4 * limits.max_batch_size
        tokens, batch = limits.max_num_tokens, limits.max_batch_size
        largest = Shape(tokens, batch, batch, tokens // self._span + batch, tokens).layout(self._offset)
        size = largest["blocks"].start + 1 + batch * limits.blocks_for(limits.max_seq_len)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=setup.device)
        self.draws = self._buffer[: 2 * batch].view(batch, 2)
        # Two steps can be in flight, and the older one's upload may not have happened yet.
        self._staging = [
            torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda) for _ in range(2)
        ]

    def upload(self, step: Step, padding: int = 0) -> Shape:
        """Describe a step on the device. A step of decodes alone can take `padding` dummy rows."""
        self._staging.reverse()
        host, counts = self._staging[0].numpy(), step.counts
        ends = step.starts + counts
        first_rows = counts.cumsum() - counts
        sizes = -(-ends // self._block_size)
        table_starts = 1 + sizes.cumsum() - sizes  # The padding rows' table comes first.
        decodes = int((counts == 1).cumprod().sum())
        spans = self._spans(step, decodes, first_rows, table_starts)
        scored = _ranges(first_rows[step.scored], counts[step.scored])
        shape = Shape(
            len(step.token_ids) + padding, len(counts) + padding, decodes + padding, len(spans), len(scored)
        )
        layout = shape.layout(self._offset)

        token_ids, positions = np.array(step.token_ids), _ranges(step.starts, counts)
        blocks = step.tables[step.seats.repeat(counts), positions // self._block_size]
        settings = step.settings[step.seats]
        settings["position"] = ends
        arrays = {
            "literals": token_ids,
            "sources": np.where(
                token_ids < 0, -2 - 2 * token_ids, layout["literals"].start + np.arange(len(token_ids))
            ),
            "positions": positions,
            "slots": blocks * self._block_size + positions % self._block_size,
            "decodes": table_starts[:decodes],
            "spans": spans.ravel(),
            "sample_rows": np.concatenate([first_rows + counts - 1, scored]),
            "settings": settings.view(np.int32),
        }
        tables_at = layout["blocks"].start
        host[self._offset : tables_at] = 0  # What padding rows read: position 0, the padding block, greedy.
        for name, values in arrays.items():
            host[layout[name]][: len(values)] = values
        tables = step.tables.ravel()[_ranges(step.seats * step.tables.shape[1], sizes)]
        host[tables_at] = PADDING_BLOCK
        host[tables_at + 1 :][: len(tables)] = tables
        used = slice(self._offset, tables_at + 1 + len(tables))
        self._buffer[used].copy_(self._staging[0][used], non_blocking=True)
        return shape

    def state(self, shape: Shape) -> dict[str, torch.Tensor]:
        """The tensors of the step last uploaded. Drawn tokens are gathered without leaving the device."""
        state = {name: self._buffer[place] for name, place in shape.layout(self._offset).items()}
        state["token_ids"] = self._buffer.index_select(0, state["sources"])
        state["spans"], state["settings"] = state["spans"].view(-1, 4), state["settings"].view(-1, 8)
        return state

    def _spans(
        self, step: Step, decodes: int, first_rows: np.ndarray, table_starts: np.ndarray
    ) -> np.ndarray:
        """The chunks in pieces that the attention kernel takes, those with the longest context first."""
        if decodes == len(step.counts):
            return np.empty((0, 4), np.int32)
        pieces = -(-step.counts[decodes:] // self._span)
        owner = np.arange(decodes, len(step.counts)).repeat(pieces)
        before = _ranges(np.zeros_like(pieces), pieces) * self._span
        lengths = np.minimum(step.counts[owner] - before, self._span)
        spans = np.stack(
            [first_rows[owner] + before, lengths, first_rows[owner], table_starts[owner]], axis=1
        )
        return spans[np.argsort(-step.starts[owner] - before, kind="stable")]


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())


def _span_limit(setup: Setup) -> int:
    if setup.device.type != "cuda":
        return 256  # Bounds the plain attention's mask.
    from llmctl.runtime.kernels.tuning import prefill_tiles

    config = setup.checkpoint.config
    return prefill_tiles(setup.device, setup.dtype, config.head_dim).rows // (
        config.num_heads // config.num_kv_heads
    )


def dummy_step(counts: Sequence[int], setup: Setup) -> Step:
    """A step of sequences with these numbers of tokens, ascending, that touches only the padding block."""
    tables = np.full((1, setup.limits.blocks_for(max(counts))), PADDING_BLOCK, np.int32)
    zeros = np.zeros(len(counts), np.int64)
    return Step(tables, np.zeros(1, SETTINGS), zeros, zeros, np.array(counts), [0] * sum(counts))


def prompt_state(setup: Setup, prompts: Sequence[Sequence[int]]) -> dict[str, torch.Tensor]:
    """For `Backend.forward`: one step over whole prompts, with a cache of its own, that samples every row."""
    counts = np.array([len(prompt) for prompt in prompts])
    seats, width = np.arange(len(prompts)), setup.limits.blocks_for(counts.max())
    tables = 1 + np.arange(len(prompts) * width, dtype=np.int32).reshape(-1, width)
    token_ids = [token for prompt in prompts for token in prompt]
    inputs = Inputs(setup)
    step = Step(tables, np.zeros(len(prompts), SETTINGS), seats, seats * 0, counts, token_ids)
    state = inputs.state(inputs.upload(step))
    state["sample_rows"] = torch.arange(len(token_ids), dtype=torch.int32, device=setup.device)
    return {**constant_state(setup), **allocate_cache(setup, tables.size + 1), **state}
