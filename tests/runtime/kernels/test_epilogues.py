"""Biases, GELU and scales by token and channel, inside our FP8 GEMMs, in Triton's interpreter."""

import pytest
import torch

from llmctl.runtime.kernels.tuning.linear import LinearTiles
from tests.fp8_cases import each_kind, errors_of
from tests.interpreter import mend_interpreter


@each_kind
@pytest.mark.parametrize(
    ("rows", "tiles"),
    [(3, LinearTiles(16, 32, 64, 4, 2, 1)), (70, LinearTiles(64, 64, 64, 4, 2, 2))],
)
def test_they_match_plain_pytorch(kind, rows, tiles, monkeypatch):
    monkeypatch.setattr("llmctl.runtime.kernels.gemms.dense.linear_tiles", lambda *_: tiles)
    monkeypatch.delattr(torch, "_scaled_mm")
    mend_interpreter(monkeypatch)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert max(errors_of(kind, rows, (160, 128), torch.float16, device)) < 2e-3
