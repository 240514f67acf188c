"""Choosing tokens from logits.

A draw is the argmax of the logits plus Gumbel noise. The noise is a hash of the request's seed, the position
and the token id, so a seeded request gets the same tokens whatever runs beside it, on any device.
"""

import math

import numpy as np
import torch

from llmctl.runtime.scheduler.request import SamplingParams

SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("top_k", "i4"),
        ("seed", "u8"),
        ("position", "i4"),
        ("logprobs", "i4"),
    ]
)
"""One row's settings, which travel as eight int32 words."""

DRAW = np.dtype([("token", "i4"), ("logprob", "f4")])

COLDEST, HOTTEST = 1e-6, 1e6
"""Temperatures are held within these, so that float32 can scale by them."""


def settings_for(params: SamplingParams, seed: int, vocab_size: int) -> np.ndarray:
    temperature = params.effective_temperature and min(max(params.effective_temperature, COLDEST), HOTTEST)
    top_k = params.top_k if params.top_k and params.top_k < vocab_size else 0
    top_p = max(params.top_p or 1.0, 1e-30)
    return np.array((temperature, top_p, params.min_p, top_k, seed, 0, params.logprobs), SETTINGS)


def sample(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """The `[rows, 2]` words of a `DRAW` for each row of `logits`, under the `[rows, 8]` of its `SETTINGS`."""
    if logits.is_cuda:
        from llmctl.runtime.kernels import sampling

        return sampling.sample(logits, settings)
    return sample_reference(logits, settings)


def sample_reference(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    tokens, logprobs = logits.argmax(dim=1).int(), logits.new_zeros(len(logits), dtype=torch.float32)
    for row, setting in enumerate(settings.cpu().numpy().view(SETTINGS)[:, 0]):
        if setting["temperature"] > 0:
            scores = (logits[row].double() - logits[row].max()) / float(setting["temperature"])
            noise = torch.from_numpy(_gumbel(int(setting["seed"]), int(setting["position"]), len(scores)))
            kept = scores >= _floor(
                scores, int(setting["top_k"]), float(setting["top_p"]), float(setting["min_p"])
            )
            tokens[row] = (scores + noise.to(scores.device)).where(kept, -math.inf).argmax()
        if setting["logprobs"]:
            logprobs[row] = logits[row].float().log_softmax(0)[tokens[row]]
    return torch.stack([tokens, logprobs.view(torch.int32)], dim=1)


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
