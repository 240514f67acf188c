"""Turns a step into the tensors that a back end reads, through one upload."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.executor.cache_tensors import CacheTensors, cache_groups
from llmctl.runtime.executor.description import Description, Geometry, num_decoding, outline
from llmctl.runtime.executor.late_words import Run, most_runs, write_runs
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.adapter_pages import max_columns
from llmctl.runtime.scheduler.drafting import lane_width
from llmctl.runtime.scheduler.sampling import SETTINGS
from llmctl.runtime.scheduler.step import Step

_PAGED, _RECURRENT = ("slots", "decodes", "spans"), ("state_decodes", "state_chunks")
"""The tensors that each group of layers has of its own. `cache_specs` describes them."""
NUM_KEPT = 64
"""Of the descriptions of decodes. Each length of draft has its own, and so has each pass of a draft model."""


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
    """One int32 buffer on the device: the last step's draws and lanes, then the next step's description."""

    def __init__(self, setup: Setup, *, many_in_flight: bool = False) -> None:
        limits, drafts = setup.limits, setup.options.speculative_config
        self._groups, self._block_size = cache_groups(setup), limits.tokens_per_block
        self._max_columns = max_columns(setup.options)
        self.span = _span_limit(setup)
        self._layouts: dict[Shape, dict[str, slice]] = {}
        self._kept: dict[Hashable, Description] = {}
        tokens, batch = limits.max_num_tokens, limits.max_batch_size
        most_draws = batch + limits.max_scored_rows
        longest = drafts.max_draft_len if drafts and drafts.on_device else 0
        num_lanes, width = min(batch, limits.max_scored_rows) if longest else 0, lane_width(longest)
        lanes = slice(4 * most_draws, 4 * most_draws + num_lanes * width)
        self._lasting = {"zero": slice(lanes.start - 1, lanes.start), "lanes": lanes}
        self._offset, self._num_lanes = 4 * cdiv(lanes.stop, 4), num_lanes
        paged = [isinstance(spec, PagedKV) for spec in self._groups]
        self._geometry = Geometry(paged, self._block_size, self.span, width)
        largest = Shape(tokens, tokens + batch, most_draws, tokens // self.span + batch, True, True)
        tables = len(self._groups) * (1 + batch * limits.blocks_for(limits.max_seq_len))
        size = self._layout(largest)["blocks"].start + tables
        self._buffer = torch.zeros(size, dtype=torch.int32, device=setup.device)
        self.draws = self._buffer[: 2 * most_draws].view(-1, 2)
        self.lanes = self._buffer[lanes].view(num_lanes, width)
        # Two steps can be in flight, and the older one's upload may not have happened yet.
        self._staging = [] if many_in_flight else [self._pinned(size) for _ in range(2)]

    def shape_of(self, step: Step, *, all_spans: bool = False) -> Shape:
        """With `all_spans`, decodes count as chunks of one row, so that any mix of the two has one shape."""
        tokens, decoding = step.num_rows, 0 if all_spans else num_decoding(step)
        decodes, spans = tokens, 0
        if decoding < len(step.slots):
            rows = step.rows()
            decodes, spans = int(rows[:decoding].sum()), int(cdiv(rows[decoding:], self.span).sum())
        return Shape(tokens, step.num_logits, decodes, spans, step.has_trees, bool(step.adapters))

    def upload(self, step: Step, shape: Shape) -> None:
        """Describe a step on the device, padded to `shape`."""
        description = self._describe(step, shape)
        start, end = self._offset, description.end
        self._staging.reverse()
        staging, words = self._staging[0] if self._staging else self._pinned(end)
        description.write(step, words)
        self._buffer[start:end].copy_(staging[start:end], non_blocking=True)

    def write_late_words(self, shape: Shape) -> None:
        """Between the upload and the forward pass, whose graph this is a part of."""
        runs = self._layout(shape)["runs"]
        if count := (runs.stop - runs.start) // len(Run._fields):
            write_runs(self._buffer, runs.start, count, self._block_size)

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

    def _describe(self, step: Step, shape: Shape) -> Description:
        key = None if shape.spans or shape.adapted or step.scored else (shape, outline(step))
        if (kept := self._kept.get(key)) and kept.has_room(step):
            return kept
        decoding = num_decoding(step) if shape.decodes else 0
        description = Description(step, decoding, self._layout(shape) | self._lasting, self._geometry)
        if key:
            self._kept[key] = description
            if len(self._kept) > NUM_KEPT:
                del self._kept[next(iter(self._kept))]
        return description

    def _pinned(self, size: int) -> tuple[torch.Tensor, np.ndarray]:
        tensor = torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        return tensor, tensor.numpy()

    def _layout(self, shape: Shape) -> dict[str, slice]:
        if shape not in self._layouts:  # Steps in a row mostly have one shape.
            self._layouts = {shape: self._lay_out(shape)}
        return self._layouts[shape]

    def _lay_out(self, shape: Shape) -> dict[str, slice]:
        sizes = dict.fromkeys(("literals", "sources", "positions"), shape.tokens)
        sizes |= {
            "trees": 2 * shape.tokens * shape.trees,
            "sample_rows": shape.logits,
            "settings": 8 * shape.logits,
            "runs": min(shape.logits, self._num_lanes) * most_runs(len(self._groups)) * len(Run._fields),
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


def _span_limit(setup: Setup) -> int:
    """The most tokens that every attention layer's kernel takes at once."""
    specs = [spec for spec in cache_groups(setup) if isinstance(spec, PagedKV)]
    if setup.device.type != "cuda" or not specs:
        return 256  # Bounds the plain attention's mask.
    from llmctl.runtime.kernels.tuning.attention import prefill_tiles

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
