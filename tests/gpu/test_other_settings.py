"""The kernel settings of other generations, run on this GPU."""

import pytest
import torch

from llmctl.api.self_test.cases import CASES
from llmctl.api.self_test.kernels import check_kernels
from llmctl.runtime.kernels import common

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


@pytest.mark.parametrize(
    ("generation", "dtype", "case"),
    [(8, torch.bfloat16, case) for case in CASES]
    + [(7, torch.float16, case) for case in CASES if case.oldest < 80],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_they_match_their_references(generation, dtype, case, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "generation", lambda device: generation)
    with torch.no_grad():
        result = check_kernels(case, tmp_path / "model", torch.device("cuda", 0), dtype)
    assert result.outcome == "passed", result.detail
