"""Speculation's bookkeeping, one launch each: moving a step's rows, accepting drafts, finding n-grams."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.scheduler import drafting
from llmctl.runtime.scheduler.sample_plan import Proposal

ACCEPTED, GIVEN, DRAWN = map(tl.constexpr, (drafting.ACCEPTED, drafting.GIVEN, drafting.DRAWN))
SLOT, LENGTH, PROPOSED, ROWS = map(
    tl.constexpr, (Proposal.SLOT, Proposal.LENGTH, Proposal.PROPOSED, Proposal.ROWS)
)
PLACES = tl.constexpr(128)
"""More than a lane has words, and a sequence has rows."""


@triton.jit(do_not_specialize=["runs"])
def runs_kernel(words, runs, PAGE: tl.constexpr):
    """One program a run."""
    run, places = words + runs + 6 * tl.program_id(0), tl.arange(0, PLACES)
    inside, table = places < tl.load(run + 2), tl.load(run + 5)
    values = tl.load(run + 3) + tl.load(words + tl.load(run)) + places
    if table > 0:
        values = tl.load(words + table + values // PAGE, inside, other=0) * PAGE + values % PAGE
    tl.store(words + tl.load(run + 1) + places * tl.load(run + 4), values, inside)


@triton.jit
def accept_kernel(lanes, table, draws, LANE: tl.constexpr, DRAWS: tl.constexpr):
    """One program a lane."""
    lane, rows = lanes + tl.program_id(0) * LANE, table + tl.program_id(0) * (ROWS + 2 * DRAWS) + ROWS
    places = tl.arange(0, PLACES)
    drawn = tl.load(draws + 2 * tl.load(rows + places, places < DRAWS, other=0))
    guessed = tl.load(rows + DRAWS + 1 + places, places < DRAWS - 1, other=-1)
    tl.store(lane + ACCEPTED, tl.min(tl.where(drawn == guessed, PLACES, places)))
    tl.store(lane + GIVEN, tl.load(rows + DRAWS).to(tl.int32))
    tl.store(lane + DRAWN + places, drawn, places < DRAWS)


@triton.jit(do_not_specialize=["history_width"])
def ngram_kernel(
    lanes, history, table, history_width, LANE: tl.constexpr, TABLE: tl.constexpr, LONGEST: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """One program a lane. A match's rank is its length, and then how far back it ends."""
    lane, own = lanes + tl.program_id(0) * LANE, table + tl.program_id(0) * TABLE
    count = tl.load(own + PROPOSED).to(tl.int32)
    if count > 0:
        tokens = history + tl.load(own + SLOT) * history_width
        known, new = tl.load(own + LENGTH).to(tl.int32), tl.load(lane + ACCEPTED) + 1
        places, last = tl.arange(0, PLACES), known + new - 1
        tl.store(tokens + known + places, tl.load(lane + DRAWN + places, places < new), places < new)
        tl.debug_barrier()
        best = tl.zeros([TILE], tl.int64)
        for start in range(0, last, TILE):
            ends = start + tl.arange(0, TILE)
            alike, matched = ends < last, tl.zeros([TILE], tl.int64)
            for back in tl.static_range(LONGEST):
                wanted = tl.load(tokens + last - back, last >= back, other=-1)
                alike &= tl.load(tokens + ends - back, (ends < last) & (ends >= back), other=-2) == wanted
                matched += alike.to(tl.int64)
            best = tl.maximum(best, tl.where(matched > 0, (matched << 32) + last - ends, 0))
        period = tl.maximum(tl.max(best).to(tl.int32), 1)
        drafts = tl.load(tokens + last + 1 - period + places % period)
        tl.store(lane + DRAWN + new + places, drafts, places < count)


def write_runs(buffer: torch.Tensor, place: int, count: int, block_size: int) -> None:
    """See `llmctl.runtime.executor.late_words`."""
    launch(runs_kernel, (count,))(buffer, place, block_size)


def accept(lanes: torch.Tensor, table: torch.Tensor, draws: torch.Tensor) -> None:
    """See `llmctl.runtime.executor.drafter.accept_reference`."""
    launch(accept_kernel, (len(lanes),))(
        lanes, table, draws, lanes.shape[1], (table.shape[1] - Proposal.ROWS) // 2
    )


def draft_ngrams(lanes: torch.Tensor, history: torch.Tensor, table: torch.Tensor, longest: int) -> None:
    """See `llmctl.runtime.executor.drafters.ngram.draft_reference`."""
    widths = history.shape[1], lanes.shape[1], table.shape[1]
    launch(ngram_kernel, (len(lanes),))(lanes, history, table, *widths, longest, 2048, num_warps=8)
