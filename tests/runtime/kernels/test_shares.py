"""Results that a GEMM leaves in shares, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from llmctl.api.self_test.cases import GEMMA, LLAMA, Case
from llmctl.api.self_test.kernels import setup_for
from llmctl.runtime.backends.deferred_sums import with_deferred_sums
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.kernels.gemms.dense import DenseGemm
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.shares import summed
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.weights import WeightReader
from tests.interpreter import mend_interpreter
from tests.kernel_cases import random_tensor, relative_error

F16, F32 = torch.float16, torch.float32
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def mended(monkeypatch):
    torch.manual_seed(0)
    mend_interpreter(monkeypatch)


def test_the_norm_gives_the_same_for_shares_as_for_their_sum():
    shares, residual = random_tensor((3, 5, 300), F32, DEVICE), random_tensor((5, 300), F16, DEVICE)
    whole, weight = summed(shares, F16), random_tensor((300,), F32, DEVICE)
    assert torch.equal(whole, (shares[0] + shares[1] + shares[2]).half())
    first, second = (add_norm(x, residual.clone(), weight, 1e-5, None) for x in (shares, whole))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("config", [LLAMA, GEMMA])
def test_a_model_runs_with_every_gemm_in_shares(config, monkeypatch, tmp_path):
    def halves(self, x, linear):
        pairs = zip(x.chunk(2, dim=1), linear.weight.chunk(2, dim=1), strict=True)
        return torch.stack([part @ weight.T for part, weight in pairs])

    monkeypatch.setattr(DenseGemm, "plain", halves)
    setup = setup_for(Case("", config), tmp_path / "model", DEVICE, F32)
    model = WeightReader(setup.checkpoint, F32, DEVICE).model()
    model = replace(model, layers=list(model.layers))
    ours, plain = GpuOps(F32, DEVICE), PlainOps(F32)
    ours.state = plain.state = prompt_state(setup, [[2, 3, 4]])
    assert relative_error(decode(with_deferred_sums(ours, model.head), model), decode(plain, model)) < 1e-5
