"""The search for n-grams, as a reference and as a kernel."""

from contextlib import closing

import numpy as np
import pytest
import torch

from llmctl.runtime.executor.drafters.ngram import draft_reference
from llmctl.runtime.kernels.drafts import draft_ngrams
from llmctl.runtime.scheduler.drafting import DRAWN, lane_width
from tests.runtime.helpers import generate, start

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def drafted(search, texts, accepted, count, longest, device="cpu"):
    """The last `accepted + 1` tokens of each text are still in its lane."""
    history = torch.full((len(texts), max(map(len, texts))), -7, dtype=torch.int32)
    lanes, table = torch.zeros((len(texts), lane_width(4)), dtype=torch.int32), []
    for lane, text in enumerate(texts):
        slot, known = len(texts) - 1 - lane, len(text) - accepted - 1
        history[slot, :known] = torch.tensor(text[:known])
        lanes[lane, : DRAWN + accepted + 1] = torch.tensor([accepted, *text[known - 1 :]])
        table.append([slot, known, count, 0])
    lanes, history = lanes.to(device), history.to(device)
    search(lanes, history, torch.tensor(table, device=device), longest)
    assert [row[: len(text)] for row, text in zip(history.tolist()[::-1], texts, strict=True)] == texts
    return lanes[:, DRAWN + accepted + 1 :][:, :count].tolist()


@pytest.mark.parametrize(
    ("text", "longest", "guess"),
    [
        ([5, 2, 8, 1, 2, 7, 1, 2], 1, [8, 1, 2]),
        ([5, 2, 8, 1, 2, 7, 1, 2], 2, [7, 1, 2]),
        ([9, 3, 4, 3, 4], 3, [3, 4, 3]),
        ([3, 1, 2], 3, [2, 2, 2]),
    ],
)
def test_the_earliest_of_the_longest_matches_decides_the_guess(text, longest, guess):
    assert drafted(draft_reference, [text], 0, 3, longest) == [guess]


@pytest.mark.parametrize(("longest", "guess"), [(1, [8, 2, 2]), (2, [7, 1, 2])])
def test_max_matching_ngram_size_decides_what_an_engine_drafts(longest, guess, tiny_llama, monkeypatch):
    """The model writes only 2s, and two of them come before the first draft."""
    guesses = []

    def recording(lanes, *others):
        draft_reference(lanes, *others)
        guesses.append(lanes[0, DRAWN + 1 :][:3].tolist())

    monkeypatch.setattr("llmctl.runtime.executor.drafters.ngram.draft_reference", recording)
    drafts = {"decoding_type": "NGram", "adapt_draft_len": False, "max_matching_ngram_size": longest}
    with closing(
        start(tiny_llama, device=torch.device("cpu"), runtime={"speculative_config": drafts})
    ) as executor:
        generate(executor, [[5, 2, 8, 2, 2, 7, 1]], max_tokens=9, logit_bias={2: 100})
    assert guesses[0] == guess


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == "cuda"))])
@pytest.mark.parametrize(("accepted", "count", "longest"), [(0, 4, 3), (4, 4, 6), (2, 1, 1)])
def test_the_kernel_drafts_as_the_reference_does(accepted, count, longest, device):
    rng = np.random.default_rng(accepted)
    sizes = [(accepted + 2, 2), (9, 2), (40, 100), (2049, 5), (5000, 4), (5000, 60)]
    texts = [rng.integers(vocab, size=length).tolist() for length, vocab in sizes]
    expected = drafted(draft_reference, texts, accepted, count, longest)
    assert drafted(draft_ngrams, texts, accepted, count, longest, device) == expected
