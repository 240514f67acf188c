"""Hopper's INT4 GEMMs at each of their settings, against float32."""

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.kernels.common import is_hopper
from tests.hopper_int4_cases import each_magnitude, each_option, each_setting, error_of
from tests.kernel_cases import int4_case, random_tensor

pytestmark = pytest.mark.gpu
BF16, GPU = torch.bfloat16, torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def on_hopper():
    if not is_hopper(GPU):
        pytest.skip("needs Hopper")
    torch.manual_seed(0)


@each_magnitude
def test_inputs_of_any_magnitude(dtype, gain, outlier):
    assert error_of(1, 1056, 2304, dtype, GPU, gain=gain, outlier=outlier) < (8e-3 if dtype == BF16 else 1e-3)


@pytest.mark.parametrize("count", [1, 4, 8])
@pytest.mark.parametrize(("width", "depth", "gated"), [(8192, 28672, False), (8192, 8192, True)])
def test_depths_whose_input_fills_shared_memory(count, width, depth, gated):
    assert error_of(count, width, depth, BF16, GPU, gated=gated, smoothed=True) < 8e-3


@each_option
def test_options(count, dtype, options):
    assert error_of(count, 1056, 2304, dtype, GPU, **options) < (8e-3 if dtype == BF16 else 1e-3)


@each_setting
def test_each_setting(count, role):
    """The widths fill no whole tile, and the last makes each program take several."""
    width, depth = [(2896, 3584), (2896, 6912), (5136, 2560), (2 * 18976, 1536)][role]
    assert error_of(count, width, depth, BF16, GPU, gated=role == 3, symmetric=True) < 8e-3


@pytest.mark.parametrize("count", [1, 2, 8, 64])
def test_no_stage_is_overwritten_while_it_is_read(count):
    """Weights that stay in the L2 cache refill a stage soonest."""
    linear, ops = int4_case(4096, 14336, 128, BF16, GPU, symmetric=True)[0], GpuOps(BF16, GPU)
    x = random_tensor((count, 14336), BF16, GPU)
    first = ops.linear(x, linear)
    assert all(torch.equal(ops.linear(x, linear), first) for _ in range(200))
