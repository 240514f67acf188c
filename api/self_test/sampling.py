"""The kernels that choose tokens, against their references on the CPU."""

from pathlib import Path

import numpy as np
import torch

from llmctl.api.self_test.cases import Result
from llmctl.runtime.executor import sampler
from llmctl.runtime.executor.drafter import accept_reference
from llmctl.runtime.executor.drafters.ngram import draft_reference
from llmctl.runtime.executor.late_words import Run, write_runs_reference
from llmctl.runtime.kernels import drafts
from llmctl.runtime.scheduler.drafting import DRAWN, lane_width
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
        sizes = [2, 2, rows - 4]  # With few rows, several programs share each.
        parts = zip(scores.split(sizes), words.to(place).split(sizes), strict=True)
        tokens.append(torch.cat([sampler.sample(*part) for part in parts])[:, 0].cpu())
    same = int((tokens[0] == tokens[1]).sum())
    alike = _same_drafts(rows, generator, device)
    detail = f"{same} of {rows} draws and {alike} of {rows} drafts are the CPU's"
    return Result("", "passed" if same == alike == rows else "FAILED", detail)


def _same_drafts(count: int, generator: torch.Generator, device: torch.device) -> int:
    """Each lane accepts some of its four drafts, finds the next, and has a run of words written."""

    def below(most: int, width: int) -> torch.Tensor:
        return torch.randint(most, (count, width), generator=generator, dtype=torch.int32)

    history, draws, width = below(3, 4096), below(2, 2), lane_width(4)
    columns = torch.tensor([[lane, 1 + 60 * lane, 4, 4] for lane in range(count)])
    table, size = torch.cat([columns, below(count, 5), below(2, 5)], dim=1), count * width
    runs = [Run(lane * width, size + 8 * lane, 4, lane % 9, 2, lane % 2 * DRAWN) for lane in range(count)]
    words = torch.cat([torch.zeros(size + 8 * count), torch.tensor(runs).view(-1)]).int()
    found = []
    for place, (accept, draft, write) in (
        (device, (drafts.accept, drafts.draft_ngrams, drafts.write_runs)),
        (torch.device("cpu"), (accept_reference, draft_reference, write_runs_reference)),
    ):
        own = words.to(place, copy=True)
        lanes = own[:size].view(count, width)
        accept(lanes, table.to(place), draws.to(place))
        draft(lanes, history.to(place, copy=True), table.to(place), 3)
        write(own, size + 8 * count, count, 4)
        found.append(torch.cat([lanes, own[size:][: 8 * count].view(count, 8)], dim=1).cpu())
    return int((found[0] == found[1]).all(dim=1).sum())
