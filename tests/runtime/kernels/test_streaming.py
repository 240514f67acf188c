"""The streaming GEMM's indices and its ring of steps, on a CPU."""

from dataclasses import replace

import pytest
import torch

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.kernels import streaming
from llmctl.runtime.kernels.tuning import streaming as tuning
from tests.fp8_cases import each_kind, errors_of
from tests.gluon_stand_in import Kernel
from tests.interpreter import mend_interpreter
from tests.kernel_cases import relative_error
from tests.streaming_cases import each_setting, input_for, weights_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the kernel itself")
F16, CPU = torch.float16, torch.device("cpu")


@pytest.fixture(autouse=True)
def chosen(monkeypatch):
    torch.manual_seed(0)
    mend_interpreter(monkeypatch)
    monkeypatch.setattr(streaming, "streaming_gemm_kernel", Kernel(streaming.streaming_gemm_kernel))
    monkeypatch.setattr(tuning, "is_hopper", lambda device: True)


@each_setting
def test_each_setting(kind, count, role):
    """A CPU counts as 4 multiprocessors, so these are narrow and wide, and a program has several tiles."""
    width, depth, gated = [(72, 3584, False), (328, 1280, False), (1296, 640, True)][role]
    linear = weights_of(kind, width, depth, F16, CPU)
    x, exact = input_for(linear, count, depth, F16), replace(linear, bias=linear.bias.float())
    assert tuning.stream_tiles(x, linear, gated)
    ours, plain = GpuOps(F16, CPU), PlainOps(torch.float32)
    ours.expect({linear: torch.zeros(70_001, dtype=torch.uint8)})
    if gated:
        found, expected = ours.gated_linear(x, linear, None), plain.gated_linear(x, exact, None)
    else:
        found, expected = ours.linear(x, linear), plain.linear(x, exact)
    assert relative_error(found, expected) < 1e-3


@each_kind
@pytest.mark.parametrize("rows", [3, 40])
def test_epilogues(kind, rows):
    assert max(errors_of(kind, rows, (96, 768), F16, "cpu")) < 2e-3


def test_what_tma_cannot_read_is_left_to_other_kernels():
    linear, x = weights_of("16 bits", 64, 64, F16, CPU), torch.zeros(3, 64, dtype=F16)
    assert tuning.stream_tiles(x, linear, False)
    assert not tuning.stream_tiles(x.repeat(1, 2)[:, :64], linear, False)
    assert not tuning.stream_tiles(x.view(-1)[1:65].view(1, 64), linear, False)
    assert not tuning.stream_tiles(x[:, :40].contiguous(), weights_of("16 bits", 64, 40, F16, CPU), False)
    assert not tuning.stream_tiles(x, weights_of("16 bits", 24, 64, F16, CPU), True)
