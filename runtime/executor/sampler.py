"""Choosing tokens from logits.

A draw is the argmax of the logits plus Gumbel noise. The noise is a hash of the request's seed, the position
and the token id, so a seeded request gets the same tokens whatever runs beside it, on any device.
"""

import math

import numpy as np
import torch

from llmctl.runtime.scheduler.sampling import SETTINGS

DRAW = np.dtype([("token", "i4"), ("logprob", "f4")])
"""A draw that fails is the token 0, which the next step can read without harm. Its log-probability says why:
NaN if a logit is NaN or plus infinity, and minus infinity if all are that."""


def sample(logits: torch.Tensor, settings: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """The `[rows, 2]` words of a `DRAW` for each row of `logits`, under the `[rows, 8]` of its `SETTINGS`."""
    if logits.is_cuda:
        from llmctl.runtime.kernels import sampling

        return sampling.sample(logits, settings, out)
    draws = sample_reference(logits, settings)
    return draws if out is None else out.copy_(draws)


def penalize(
    scores: torch.Tensor, counts: torch.Tensor, slots: torch.Tensor, penalties: torch.Tensor
) -> None:
    """Lower float32 `scores` in place. Each row has a row of token `counts`, and its three penalties."""
    if scores.is_cuda:
        from llmctl.runtime.kernels import sampling

        return sampling.penalize(scores, counts, slots, penalties)
    return penalize_reference(scores, counts, slots, penalties)


def mask(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    """In these `rows`, set the logits to minus infinity in place where their `masks` have no bit set.

    A negative row is skipped.
    """
    if logits.is_cuda:
        from llmctl.runtime.kernels import sampling

        return sampling.mask(logits, rows, masks)
    return mask_reference(logits, rows, masks)


def mask_reference(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    rows, masks = rows[rows >= 0], masks[: len(rows)][rows >= 0]
    allowed = np.unpackbits(masks.cpu().numpy().view(np.uint8), 1, logits.shape[1], "little")
    logits[rows] = logits[rows].where(torch.from_numpy(allowed).bool().to(logits.device), -math.inf)


def sample_reference(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    peaks, tokens = logits.max(dim=1)
    sound = peaks.isfinite()
    tokens = tokens.int().where(sound, 0)
    logprobs = torch.where(sound, 0.0, torch.where(peaks == -math.inf, -math.inf, math.nan))
    for row, (setting, usable) in enumerate(
        zip(settings.cpu().numpy().view(SETTINGS)[:, 0], sound.tolist(), strict=True)
    ):
        if usable and setting["temperature"] > 0:
            scores = (logits[row].double() - peaks[row]) / float(setting["temperature"])
            noise = torch.from_numpy(_gumbel(int(setting["seed"]), int(setting["position"]), len(scores)))
            floor = _floor(scores, int(setting["top_k"]), float(setting["top_p"]), float(setting["min_p"]))
            tokens[row] = (scores + noise.to(scores.device)).where(scores >= floor, -math.inf).argmax()
        if usable and setting["logprobs"]:
            logprobs[row] = logits[row].float().log_softmax(0)[tokens[row]]
    return torch.stack([tokens, logprobs.view(torch.int32)], dim=1)


def penalize_reference(
    scores: torch.Tensor, counts: torch.Tensor, slots: torch.Tensor, penalties: torch.Tensor
) -> None:
    counts = counts[slots]
    rows, ids = counts.nonzero(as_tuple=True)
    values, uses, (repetition, presence, frequency) = scores[rows, ids], counts[rows, ids], penalties[rows].T
    values = torch.where(values > 0, values / repetition, values * repetition)
    scores[rows, ids] = values - torch.where(uses > 0, presence + frequency * uses, 0.0)


def _floor(scores: torch.Tensor, top_k: int, top_p: float, min_p: float) -> float:
    """The lowest score that the filters keep, where the highest is 0."""
    floor = scores.topk(top_k).values[-1].item() if top_k else -math.inf
    if top_p < 1:
        ranked = scores[scores >= floor].sort(descending=True).values
        mass = ranked.exp().cumsum(0)
        floor = ranked[torch.searchsorted(mass, mass[-1] * top_p)].item()
    return max(floor, math.log(min_p)) if min_p else floor


def _mix(h: np.ndarray) -> np.ndarray:
    h = (h ^ (h >> 16)) * np.uint32(0x7FEB352D)
    h = (h ^ (h >> 15)) * np.uint32(0x446CA68B)
    return h ^ (h >> 16)


def _gumbel(seed: int, position: int, count: int) -> np.ndarray:
    high, low = (np.array([word], np.uint32) for word in divmod(seed, 2**32))
    stream = _mix(low ^ _mix(high + np.uint32(position)))
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) + stream) ^ high)
    return -np.log(-np.log(((bits >> 9) + 0.5) / 2**23))
