import json
import os

import pytest
import torch
from typer.testing import CliRunner

from llmctl.api.self_test import kernels, run
from llmctl.api.self_test.cases import CASES
from llmctl.api.self_test.engines import check_engine
from llmctl.cli.app import app
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.plugins.paged_attention import PagedAttention

CPU = torch.device("cpu")


def crash(folder):
    os.abort()


@pytest.mark.parametrize("case", [CASES[0], CASES[-2]], ids=lambda case: case.name)
def test_a_wrong_kernel_is_named_and_the_operations_after_it_are_not(case, tmp_path, monkeypatch):
    class Faulty(PlainOps):
        def plugin(self, plugin, x, *others):
            y = super().plugin(plugin, x, *others)
            return y * 1.05 if isinstance(plugin, PagedAttention) and len(x) == 5 else y

    assert kernels.check_kernels(case, tmp_path / "right", CPU, torch.float32).outcome == "passed"
    monkeypatch.setattr(kernels, "ops_for", lambda setup: Faulty(setup.dtype))
    result = kernels.check_kernels(case, tmp_path / "wrong", CPU, torch.float32)
    assert result[1:] == ("FAILED", "paged_attention is off by 5.00%; the limit is 1.5%")


def test_an_engine_agrees_with_one_plain_pass(tmp_path):
    assert check_engine(tmp_path, "torch", 1).outcome == "passed"


def test_a_crash_costs_one_row_and_the_status(monkeypatch):
    monkeypatch.setattr(run, "_checks", lambda count: [("bad", crash), ("idle", "no reason")])
    result = CliRunner().invoke(app, ["doctor", "--self-test", "--json"])
    rows = json.loads(result.stdout)["self_test"]
    assert (result.exit_code, [row["outcome"] for row in rows]) == (1, ["FAILED", "skipped"])


@pytest.mark.parametrize(
    "where", [pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.heavy)]
)
def test_the_whole_of_it(where):
    result = CliRunner().invoke(app, ["doctor", "--self-test"])
    print(result.stdout)
    assert result.exit_code == 0
    assert "| torch back end | passed |" in result.stdout
    assert ("| tensorrt back end | passed |" in result.stdout) == (where == "gpu")
