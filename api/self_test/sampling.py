"""The kernels that choose tokens, against their references on the CPU."""

from pathlib import Path

import numpy as np
import torch

from llmctl.api.self_test.cases import Result
from llmctl.runtime.executor import sampler
from llmctl.runtime.executor.drafters.ngram import draft_reference
from llmctl.runtime.kernels.ngram import draft_ngrams
from llmctl.runtime.scheduler.drafting import lane_width
from llmctl.runtime.scheduler.sampling import Sampling


def check_sampling(folder: Path, device: torch.device) -> Result:
    generator, rows, vocab = torch.Generator().manual_seed(0), 64, 5000
    logits = 4 * torch.randn(rows, vocab, generator=generator)
    counts = (torch.rand(rows, vocab, generator=generator) * 1.1).int()
    masks = torch.randint(-(2**31), 2**31, (rows, vocab // 32 + 1), generator=generator, dtype=torch.int32)
    kinds = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01}]
    settings = [Sampling(max_len=1, seeds=[], **kinds[row % 3]).settings(row) for row in range(rows)]  # type: ignore[arg-type]
    words, slots = torch.from_numpy(np.stack(settings).view(np.int32)).view(rows, -1), torch.arange(rows)
    penalties, tokens = torch.tensor([[1.3, 0.5, 0.2]] * rows), []
    for place in (device, torch.device("cpu")):
        scores = logits.to(place, copy=True)
        sampler.penalize(scores, counts.to(place), slots.to(place), penalties.to(place))
        sampler.mask(scores, slots.to(place), masks.to(place))
        tokens.append(sampler.sample(scores, words.to(place))[:, 0].cpu())
    same = int((tokens[0] == tokens[1]).sum())
    drafts = _same_drafts(rows, generator, device)
    detail = f"{same} of {rows} draws and {drafts} of {rows} n-gram drafts are the CPU's"
    return Result("", "passed" if same == drafts == rows else "FAILED", detail)


def _same_drafts(count: int, generator: torch.Generator, device: torch.device) -> int:
    """Of sequences with five different tokens, which is also the most that a step adds."""
    history, lanes = (
        torch.randint(5, (count, width), generator=generator, dtype=torch.int32)
        for width in (4096, lane_width(4))
    )
    table, found = (
        torch.tensor([[lane, 1 + 60 * lane, 4, 4] for lane in range(count)]),
        lanes.to(device, copy=True),
    )
    draft_ngrams(found, history.to(device), table.to(device), 3)
    draft_reference(lanes, history, table, 3)
    return int((found.cpu() == lanes).all(dim=1).sum())
