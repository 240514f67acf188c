"""Greedy choice, temperature, top-k, top-p and min-p in one kernel, with no sort; penalties; and masks."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, multiprocessors
from llmctl.runtime.kernels.launching import launch

INF = tl.constexpr(float("inf"))
NAN_BITS = tl.constexpr(0x7FC00000)
LOG2_E = tl.constexpr(1.4426950408889634)
MOST_PARTS = tl.constexpr(64)
"""Of a row, each of which has a program. A part is every so many tiles."""
PEAKS, WINNERS, NUM_DONE, NOTES = map(tl.constexpr, (0, 128, 256, 260))
"""The words that a row's programs share: a value and a token for each part, twice, and a counter."""


@triton.jit
def _mix(h):
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x446CA68B
    return h ^ (h >> 16)


@triton.jit
def _load(row, ids, VOCAB: tl.constexpr):
    return tl.load(row + ids, ids < VOCAB, other=-INF).to(tl.float32)


@triton.jit
def _weigh(row, pivot, peak, sharpness, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """The weight of the logits from `pivot` up, the least of them, and the greatest of the others.

    A logit weighs `2 ** ((logit - peak) * sharpness)`, or 1 if `sharpness` is None.
    """
    weight = tl.zeros([LANES], tl.float32)
    above, below = tl.full([LANES], INF, tl.float32), tl.full([LANES], -INF, tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=3):
        x = _load(row, start + tl.arange(0, LANES), VOCAB)
        kept = x >= pivot
        weight += tl.where(kept, 1.0 if sharpness is None else tl.exp2((x - peak) * sharpness), 0.0)
        above, below = (
            tl.where(kept, tl.minimum(above, x), above),
            tl.where(kept, below, tl.maximum(below, x)),
        )
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(row, low, peak, target, sharpness, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """The greatest logit from `low` up at which the weight reaches `target`. Bounds snap to real logits."""
    high = peak
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _weigh(row, pivot, peak, sharpness, VOCAB, LANES)
        low, high = tl.where(weight >= target, above, low), tl.where(weight >= target, high, below)
    return low


@triton.jit
def _scan(row, first, stride, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """Each lane's greatest logit in a part, with infinity for NaN, and its token."""
    lanes = tl.arange(0, LANES)
    best, best_ids = tl.full([LANES], -INF, tl.float32), lanes
    for start in tl.range(first, VOCAB, stride, num_stages=4):
        x = _load(row, start + lanes, VOCAB)
        best_ids = tl.where(x > best, start + lanes, best_ids)
        best = tl.maximum(best, x, propagate_nan=tl.PropagateNan.ALL)  # This costs no more than ignoring NaN.
    return tl.where(best < INF, best, INF), best_ids


@triton.jit
def _winner(best, best_ids, VOCAB: tl.constexpr):
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB - 1))


@triton.jit
def _note(notes, best, best_ids, VOCAB: tl.constexpr):
    tl.store(notes + tl.program_id(1), tl.max(best).to(tl.int32, bitcast=True))
    tl.store(notes + MOST_PARTS + tl.program_id(1), _winner(best, best_ids, VOCAB))


@triton.jit
def _noted(notes, LANES: tl.constexpr):
    """Each part's value and token, in a lane of its own."""
    parts = tl.arange(0, LANES)
    there = parts < tl.num_programs(1)
    values = tl.load(notes + parts, there, volatile=True).to(tl.float32, bitcast=True)
    return tl.where(there, values, -INF), tl.load(notes + MOST_PARTS + parts, there, other=0, volatile=True)


@triton.jit
def peaks_kernel(notes, logits, VOCAB: tl.constexpr, LANES: tl.constexpr, CHAINED: tl.constexpr):
    """One program for each part of each row."""
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    notes += tl.program_id(0) * NOTES
    await_inputs(CHAINED)
    best, best_ids = _scan(row, tl.program_id(1) * LANES, tl.num_programs(1) * LANES, VOCAB, LANES)
    _note(notes + PEAKS, best, best_ids, VOCAB)
    tl.store(notes + NUM_DONE, 0)


@triton.jit
def sample_kernel(
    draws, logits, settings, notes, VOCAB: tl.constexpr, LANES: tl.constexpr, CHAINED: tl.constexpr
):
    """Each filter is a floor under the logits; Gumbel noise then picks among the rest.

    If a row has several parts, their programs find the same floor, and the last to end compares their picks.
    """
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    settings += tl.program_id(0) * 8
    notes += tl.program_id(0) * NOTES
    lanes, part, parts = tl.arange(0, LANES), tl.program_id(1), tl.num_programs(1)
    await_inputs(CHAINED)
    temperature = tl.load(settings).to(tl.float32, bitcast=True)

    if (parts == 1) | ((temperature > 0) & (tl.load(settings + 3) > 0)):
        best, best_ids = _scan(row, 0, LANES, VOCAB, LANES)  # Top-k needs every lane's maximum.
    else:
        best, best_ids = _noted(notes + PEAKS, LANES)
    peak, is_last = tl.max(best), part == 0
    sound = tl.abs(peak) < INF
    if sound & (temperature > 0):
        top_p = tl.load(settings + 1).to(tl.float32, bitcast=True)
        min_p = tl.load(settings + 2).to(tl.float32, bitcast=True)
        top_k = tl.load(settings + 3)
        sharpness = LOG2_E / temperature
        floor = peak - 40 / sharpness  # No draw of the noise lifts anything below this to the top.
        if top_k > 0:
            # If k lanes' maxima reach a value, so do k logits: a close lower bound, for no extra pass.
            high = peak
            for _ in range(12):
                pivot = floor * 0.5 + high * 0.5
                enough = tl.sum((best >= pivot).to(tl.int32)) >= top_k
                floor, high = tl.where(enough, pivot, floor), tl.where(enough, high, pivot)
            floor = _cutoff(row, floor, peak, top_k, None, VOCAB, LANES)
        if top_p < 1:
            mass, floor, _below = _weigh(row, floor, peak, sharpness, VOCAB, LANES)
            floor = _cutoff(row, floor, peak, mass * top_p, sharpness, VOCAB, LANES)
        if min_p > 0:
            floor = tl.maximum(floor, peak + tl.log2(min_p) / sharpness)

        seed_low, seed_high = tl.load(settings + 4).to(tl.uint32), tl.load(settings + 5).to(tl.uint32)
        stream = _mix(seed_low ^ _mix(tl.load(settings + 6).to(tl.uint32) + seed_high))
        best = tl.full([LANES], -INF, tl.float32)
        for start in tl.range(part * LANES, VOCAB, parts * LANES, num_stages=3):
            x = _load(row, start + lanes, VOCAB)
            bits = _mix(_mix((start + lanes).to(tl.uint32) + stream) ^ seed_high)
            uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
            x = tl.where(x >= floor, (x - peak) * sharpness - tl.log2(-tl.log(uniform)), -INF)
            best, best_ids = tl.maximum(best, x), tl.where(x > best, start + lanes, best_ids)
        if parts > 1:
            _note(notes + WINNERS, best, best_ids, VOCAB)
            tl.debug_barrier()
            is_last = tl.atomic_add(notes + NUM_DONE, 1) == parts - 1
            if is_last:
                best, best_ids = _noted(notes + WINNERS, LANES)

    if is_last:
        token = tl.where(sound, _winner(best, best_ids, VOCAB), 0)
        logprob = tl.zeros([], tl.float32)
        if sound & (tl.load(settings + 7) != 0):
            total, _least, _rest = _weigh(row, -INF, peak, LOG2_E, VOCAB, LANES)
            logprob = tl.load(row + token).to(tl.float32) - peak - tl.log(total)
        tl.store(draws + tl.program_id(0) * 2, token)
        failure = tl.where(peak > 0, NAN_BITS, peak.to(tl.int32, bitcast=True))
        tl.store(
            draws + tl.program_id(0) * 2 + 1, tl.where(sound, logprob.to(tl.int32, bitcast=True), failure)
        )


@triton.jit
def penalize_kernel(scores, counts, slots, penalties, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Reads a row's counts, and touches only the scores of the few tokens that have been seen."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    uses = tl.load(counts + tl.load(slots + row) * VOCAB + ids, ids < VOCAB, other=0).to(tl.float32)
    own = penalties + 3 * row
    repetition, presence, frequency = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    x = tl.load(scores + row * VOCAB + ids, uses != 0, other=0.0)
    x = tl.where(x > 0, x / repetition, x * repetition) - tl.where(uses > 0, presence + frequency * uses, 0.0)
    tl.store(scores + row * VOCAB + ids, x, uses != 0)


@triton.jit(do_not_specialize=["width"])
def mask_kernel(logits, rows, masks, width, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Rewrites whole blocks, since stores that skip single tokens could not be vectorized."""
    index, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + index)
    if row >= 0:
        words = tl.load(masks + index * width + ids // 32, ids < VOCAB, other=0)
        own = logits + row * VOCAB + ids
        x = tl.load(own, ids < VOCAB)
        kept = tl.where((words >> (ids % 32)) & 1 != 0, x.to(tl.float32), -INF)
        tl.store(own, kept.to(x.dtype), ids < VOCAB)


def sample(logits: torch.Tensor, settings: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """See `llmctl.runtime.executor.sampler.sample`, which this matches token for token."""
    rows, vocab = logits.shape
    draws = settings.new_zeros((rows, 2)) if out is None else out  # Valid tokens, even if it only compiles.
    lanes, options = min(4096, triton.next_power_of_2(vocab)), chained(logits.device)
    notes, idle = settings.new_empty((rows, NOTES.value)), multiprocessors(logits.device) // max(rows, 1)
    parts = max(1, min(idle, triton.cdiv(vocab, lanes), MOST_PARTS.value))
    if parts > 1:
        launch(peaks_kernel, (rows, parts))(notes, logits, vocab, lanes, num_warps=16, **options)
    launch(sample_kernel, (rows, parts))(
        draws, logits, settings, notes, vocab, lanes, num_warps=16, **options
    )
    return draws


def penalize(
    scores: torch.Tensor, counts: torch.Tensor, slots: torch.Tensor, penalties: torch.Tensor
) -> None:
    """See `llmctl.runtime.executor.sampler.penalize`."""
    rows, vocab = scores.shape
    launch(penalize_kernel, (rows, triton.cdiv(vocab, 4096)))(
        scores, counts, slots, penalties, vocab, 4096, num_warps=8
    )


def mask(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    """See `llmctl.runtime.executor.sampler.mask`."""
    vocab = logits.shape[1]
    launch(mask_kernel, (len(rows), triton.cdiv(vocab, 4096)))(
        logits, rows, masks, masks.shape[1], vocab, 4096, num_warps=8
    )
