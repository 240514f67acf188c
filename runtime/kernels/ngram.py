"""Drafting by looking a sequence's last tokens up in its history."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.scheduler.drafting import ACCEPTED, DRAWN
from llmctl.runtime.scheduler.sample_plan import Proposal


@triton.jit(do_not_specialize=["history_width"])
def ngram_kernel(
    lanes, history, table, history_width, LANE: tl.constexpr, TABLE: tl.constexpr, LONGEST: tl.constexpr,
    ACCEPTED: tl.constexpr, DRAWN: tl.constexpr, SLOT: tl.constexpr, LENGTH: tl.constexpr,
    PROPOSED: tl.constexpr, PLACES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program a lane. A match's rank is its length, and then where it ends."""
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
            best = tl.maximum(best, tl.where(ends < last, (matched << 32) + ends, 0))
        end = tl.max(best).to(tl.int32)
        drafts = tl.load(tokens + end + 1 + places % (last - end))
        tl.store(lane + DRAWN + new + places, drafts, places < count)


def draft_ngrams(lanes: torch.Tensor, history: torch.Tensor, table: torch.Tensor, longest: int) -> None:
    """See `llmctl.runtime.executor.drafters.ngram.draft_reference`."""
    ngram_kernel[(len(lanes),)](
        lanes, history, table, history.shape[1], lanes.shape[1], table.shape[1], longest, ACCEPTED, DRAWN,
        Proposal.SLOT, Proposal.LENGTH, Proposal.PROPOSED, triton.next_power_of_2(lanes.shape[1]), 2048,
        num_warps=8,
    )  # fmt: skip
