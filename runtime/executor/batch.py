"""Turns a step into the tensors that a back end reads, through one upload."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.executor.cache_tensors import CacheTensors, cache_groups
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.adapter_pages import max_columns
from llmctl.runtime.scheduler.block_pool import PADDING_BLOCK
from llmctl.runtime.scheduler.sampling import SETTINGS
from llmctl.runtime.scheduler.step import Step

_PAGED, _RECURRENT = ("slots", "decodes", "spans"), ("state_decodes", "state_chunks")
"""The tensors that each group of layers has of its own. `cache_specs` describes them."""


class Shape(NamedTuple):
    """A step's sizes, padding included. They alone settle where each input lies, as a CUDA graph needs."""

    tokens: int
    logits: int
    decodes: int
    spans: int = 0
    trees: bool = False
    """Whether rows say which rows of their chunk they see, as drafts must."""
    adapted: bool = False

    def fits(self, padded: "Shape") -> bool:
        return (self.trees, self.adapted) == (padded.trees, padded.adapted) and all(
            own <= other for own, other in zip(self, padded, strict=True)
        )


class Inputs:
    """One int32 buffer on the device: the last step's draws, then the next step's description."""

    def __init__(self, setup: Setup) -> None:
        limits, self._block_size = setup.limits, setup.limits.tokens_per_block
        self._groups = cache_groups(setup)
        self._max_columns = max_columns(setup.options)
        self.span = _span_limit(setup)
        tokens, batch = limits.max_num_tokens, limits.max_batch_size
        most_draws = batch + limits.max_scored_rows
        self._offset = 4 * most_draws
        largest = self._layout(Shape(tokens, tokens + batch, batch, tokens // self.span + batch, True, True))
        size = largest["blocks"].start + len(self._groups) * (
            1 + batch * limits.blocks_for(limits.max_seq_len)
        )
        self._buffer = torch.zeros(size, dtype=torch.int32, device=setup.device)
        self.draws = self._buffer[: 2 * most_draws].view(-1, 2)
        # Two steps can be in flight, and the older one's upload may not have happened yet.
        self._staging = [
            torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda) for _ in range(2)
        ]

    def shape_of(self, step: Step, *, all_spans: bool = False) -> Shape:
        """With `all_spans`, decodes count as chunks of one row, so that any mix of the two has one shape."""
        rows, decodes = (
            _rows(step),
            0 if all_spans or step.drafts else int((step.counts == 1).cumprod().sum()),
        )
        spans = int((cdiv(rows[decodes:], self.span)).sum())
        return Shape(int(rows.sum()), step.num_logits, decodes, spans, bool(step.drafts), bool(step.adapters))

    def upload(self, step: Step, shape: Shape) -> None:
        """Describe a step on the device, padded to `shape`."""
        self._staging.reverse()
        host, layout = self._staging[0].numpy(), self._layout(shape)
        arrays = self._describe(step, min(shape.decodes, len(step.slots)), layout["literals"].start)
        end = layout["blocks"].start + len(arrays["blocks"])
        host[self._offset : layout["blocks"].start] = 0  # Padding rows: position 0, in the padding block.
        for name, values in arrays.items():
            host[layout[name]][: len(values)] = values
        self._buffer[self._offset : end].copy_(self._staging[0][self._offset : end], non_blocking=True)

    def state(self, shape: Shape) -> dict[str, torch.Tensor]:
        """The tensors of the step last uploaded. Drawn tokens are gathered without leaving the device."""
        views = {name: self._buffer[place] for name, place in self._layout(shape).items()}
        state = {name: views[name] for name in ("positions", "blocks", "sample_rows")}
        state |= {
            "token_ids": self._buffer.index_select(0, views["sources"]),
            "trees": views["trees"].view(-1, 2),
        }
        if shape.adapted:
            state |= {name: views[name] for name in ("owners", "sampled_owners")}
            state["adapter_columns"] = views["adapter_columns"].view(-1, 2)
        for group, (spec, layers) in enumerate(self._groups.items()):
            *vectors, table = _PAGED if isinstance(spec, PagedKV) else _RECURRENT
            own = {name: views[f"{name}.{group}"] for name in vectors}
            own[table] = views[f"{table}.{group}"].view(-1, 4)
            state |= {f"{name}.{layer}": view for name, view in own.items() for layer in layers}
        return state

    def settings(self, shape: Shape) -> torch.Tensor:
        return self._buffer[self._layout(shape)["settings"]].view(-1, 8)

    def _layout(self, shape: Shape) -> dict[str, slice]:
        sizes = dict.fromkeys(("literals", "sources", "positions"), shape.tokens)
        sizes |= {
            "trees": 2 * shape.tokens * shape.trees,
            "sample_rows": shape.logits,
            "settings": 8 * shape.logits,
        }
        if shape.adapted:
            sizes |= {
                "owners": shape.tokens,
                "sampled_owners": shape.logits,
                "adapter_columns": 2 * self._max_columns,
            }
        for group, spec in enumerate(self._groups):
            if isinstance(spec, PagedKV):
                own = zip(_PAGED, (shape.tokens, shape.decodes, 4 * shape.spans), strict=True)
            else:  # Each chunk has a span and a row of logits at least.
                own = zip(_RECURRENT, (shape.decodes, 4 * min(shape.spans, shape.logits)), strict=True)
            sizes |= {f"{name}.{group}": size for name, size in own}
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = list(accumulate((cdiv(size, 4) * 4 for size in sizes.values()), initial=self._offset))
        layout = {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
        return {**layout, "blocks": slice(starts[-1], None)}

    def _describe(self, step: Step, decodes: int, literals_at: int) -> dict[str, np.ndarray]:
        counts, rows, size = step.counts, _rows(step), self._block_size
        ends, first_rows = step.starts + counts, rows.cumsum() - rows
        known, known_positions = _ranges(first_rows, counts), _ranges(step.starts, counts)
        token_ids, positions = np.zeros((2, rows.sum()), np.int32)
        token_ids[known], positions[known] = step.token_ids, known_positions
        trees = np.zeros((len(positions) if step.drafts else 0, 2), np.int32)
        draws, owners = [first_rows + counts - 1], [np.arange(len(counts))]
        for index, draft in step.drafts.items():
            at = first_rows[index] + counts[index] + np.arange(len(draft.tokens))
            token_ids[at], positions[at] = draft.tokens, ends[index] + draft.depths
            trees[at] = counts[index] + np.transpose([draft.forks, draft.branches])
            draws.append(at)
            owners.append(np.full(len(at), index))
        settings = step.settings[step.slots[np.concatenate(owners)]]
        settings["position"] = positions[np.concatenate(draws)] + 1
        arrays = {
            "literals": token_ids,
            "sources": np.where(token_ids < 0, -2 - 2 * token_ids, literals_at + np.arange(len(token_ids))),
            "positions": positions,
            "trees": trees.ravel(),
            "sample_rows": np.concatenate([*draws, _ranges(first_rows[step.scored], counts[step.scored])]),
            "settings": settings.view(np.int32),
        }
        if step.adapters:
            arrays["owners"] = step.adapters.owners.repeat(rows)
            arrays["sampled_owners"] = arrays["owners"][arrays["sample_rows"]]
            arrays["adapter_columns"] = step.adapters.columns.ravel()

        sizes = cdiv(ends, size)
        entries = _ranges(step.slots * step.tables.shape[2], sizes)
        spans, span_owners = self._spans(step.starts, rows, first_rows, decodes)
        for group, (spec, tables) in enumerate(zip(self._groups, step.tables, strict=True)):
            if not isinstance(spec, PagedKV):
                states = tables[step.slots, 0]
                arrays[f"state_decodes.{group}"] = states[:decodes]
                arrays[f"state_chunks.{group}"] = np.column_stack([first_rows, rows, counts, states])[
                    decodes:
                ].ravel()
                continue
            table_starts = 1 + group * len(entries) + sizes.cumsum() - sizes  # After the padding rows' table.
            slots = np.zeros_like(positions)
            slots[known] = (
                tables[step.slots.repeat(counts), known_positions // size] * size + known_positions % size
            )
            arrays[f"slots.{group}"], arrays[f"decodes.{group}"] = slots, table_starts[:decodes]
            arrays[f"spans.{group}"] = np.column_stack([spans, table_starts[span_owners]]).ravel()
        arrays["blocks"] = np.concatenate(
            [[PADDING_BLOCK], *(tables.ravel()[entries] for tables in step.tables)]
        )
        return arrays

    def _spans(
        self, starts: np.ndarray, rows: np.ndarray, first_rows: np.ndarray, decodes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chunks in pieces that the attention kernel takes, longest context first, and whose they are."""
        if decodes == len(rows):
            return np.empty((0, 3), np.int32), np.empty(0, np.int32)
        pieces = cdiv(rows[decodes:], self.span)
        owners = np.arange(decodes, len(rows)).repeat(pieces)
        before = _ranges(np.zeros_like(pieces), pieces) * self.span
        spans = np.column_stack(
            [first_rows[owners] + before, np.minimum(rows[owners] - before, self.span), first_rows[owners]]
        )
        order = np.argsort(-starts[owners] - before, kind="stable")
        return spans[order], owners[order]


def _rows(step: Step) -> np.ndarray:
    """Each sequence's rows: its known tokens, then its draft."""
    rows = step.counts.copy()
    for index, draft in step.drafts.items():
        rows[index] += len(draft.tokens)
    return rows


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())


def _span_limit(setup: Setup) -> int:
    """The most tokens that every attention layer's kernel takes at once."""
    specs = [spec for spec in cache_groups(setup) if isinstance(spec, PagedKV)]
    if setup.device.type != "cuda" or not specs:
        return 256  # Bounds the plain attention's mask.
    from llmctl.runtime.kernels.tuning import prefill_tiles

    return min(
        prefill_tiles(setup.device, setup.dtype, spec.head_dim).span(spec.num_heads // spec.num_kv_heads)
        for spec in specs
    )


def bare_step(setup: Setup, prompts: Sequence[Sequence[int]], *, own_blocks: bool = False) -> Step:
    """A greedy step over whole prompts. They use the padding block, unless they get their own."""
    counts, slots = np.array([len(prompt) for prompt in prompts]), np.arange(len(prompts))
    width = setup.limits.blocks_for(counts.max())
    table = np.arange(1, len(prompts) * width + 1, dtype=np.int32).reshape(-1, width) * own_blocks
    tables, token_ids = (
        np.stack([table] * len(cache_groups(setup))),
        [token for each in prompts for token in each],
    )
    return Step(tables, np.zeros(len(prompts), SETTINGS), slots, slots * 0, counts, token_ids)


def prompt_state(setup: Setup, prompts: Sequence[Sequence[int]]) -> dict[str, torch.Tensor]:
    """For `Backend.forward`: one step over whole prompts, with its own KV cache, that samples every row."""
    inputs, step = Inputs(setup), bare_step(setup, prompts, own_blocks=True)
    shape = inputs.shape_of(step)
    inputs.upload(step, shape)
    cache = CacheTensors(setup, num_blocks=step.tables[0].size + 1)
    every_row = torch.arange(shape.tokens, dtype=torch.int32, device=setup.device)
    return {**constant_state(setup), **cache.state, **inputs.state(shape), "sample_rows": every_row}
