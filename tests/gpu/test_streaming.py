"""The streaming GEMM at each of its settings, against float32."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from llmctl.api.self_test.cases import WIDE_LLAMA, Case
from llmctl.api.self_test.kernels import setup_for
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.kernels.common import is_hopper
from llmctl.runtime.kernels.gemms import GPU_GEMMS
from llmctl.runtime.kernels.tuning.streaming import stream_tiles
from llmctl.runtime.models.decoder import decode
from tests.kernel_cases import relative_error
from tests.streaming_cases import each_setting, input_for, weights_of

pytestmark = pytest.mark.gpu
BF16, F16, GPU = torch.bfloat16, torch.float16, torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def on_hopper():
    if not is_hopper(GPU):
        pytest.skip("needs Hopper")
    torch.manual_seed(0)


def check(linear, count, depth, dtype, *, gated):
    """The input's storage goes on with rows of NaN, or ends with its last row."""
    values = input_for(linear, count, depth, dtype)
    roomy = torch.full((64, depth), torch.nan, device=GPU).to(values.dtype)[:count].copy_(values)
    assert stream_tiles(values, linear, gated)
    ours, plain = GpuOps(dtype, GPU), PlainOps(torch.float32)
    exact = replace(linear, bias=linear.bias.float())
    if gated:
        first, second = (ours.gated_linear(x, linear, None) for x in (values, roomy))
        expected = plain.gated_linear(values, exact, None)
    else:
        first, second = (ours.linear(x, linear) for x in (values, roomy))
        expected = plain.linear(values, exact)
    assert torch.equal(first, second)
    assert relative_error(first, expected) < (1e-3 if dtype == F16 and not linear.input_scale else 8e-3)


@each_setting
def test_each_setting(kind, count, role):
    """The widths fill no whole tile, and the last makes each program take several."""
    width, depth, gated = [(2896, 3584, False), (5136, 2560, False), (2 * 18960, 1536, True)][role]
    check(weights_of(kind, width, depth, BF16, GPU), count, depth, BF16, gated=gated)


@pytest.mark.parametrize(("width", "depth"), [(1, 2048), (50, 32), (2880, 2880), (50257, 576)])
def test_shapes_that_fill_no_whole_step(width, depth):
    check(weights_of("16 bits", width, depth, F16, GPU), 5, depth, F16, gated=False)


@pytest.mark.parametrize(
    ("kind", "count", "biased"),
    [("fp8", 2100, True), ("16 bits", 2100, True), ("16 bits", 100, False), ("16 bits", 200, False)],
)
def test_the_tiled_gated_gemm(kind, count, biased):
    linear = weights_of(kind, 4096, 2048, BF16, GPU)
    linear = linear if biased else replace(linear, bias=None)
    x, exact = (
        input_for(linear, count, 2048, BF16),
        replace(linear, bias=linear.bias.float() if biased else None),
    )
    found = GPU_GEMMS[type(linear)](BF16, GPU).gated(x, linear, None)
    assert relative_error(found, PlainOps(torch.float32).gated_linear(x, exact, None)) < 8e-3


@pytest.mark.parametrize(
    ("quantization", "limit"),
    [({}, 0.02), ({"quant_algo": "FP8"}, 0.1), ({"quant_algo": "W4A16_AWQ", "group_size": 128}, 0.02)],
)
def test_a_graph_of_layers_gives_the_plain_logits_each_time(quantization, limit, tmp_path):
    """Kernels overlap only in a graph, so that is where one that waits too little shows."""
    setup = setup_for(
        Case("layers", WIDE_LLAMA | {"num_hidden_layers": 3}, quantization), tmp_path / "model", GPU, BF16
    )
    backend, plain = TorchBackend(setup), PlainOps(BF16)
    for length in (1, 30):
        plain.state = state = prompt_state(setup, [list(range(2, 2 + length))])
        expected, eager = decode(plain, backend.model), backend.forward(state)
        assert relative_error(eager, expected) < limit
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = backend.forward(state)
        for _ in range(20):
            graph.replay()
            assert torch.equal(logits, eager)
