"""The packed layout and its kernels: in the interpreter on a CPU, compiled on a GPU."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from llmctl.runtime.backends import plain_ops
from llmctl.runtime.kernels import int4
from llmctl.runtime.kernels.tuning.int4 import Int4Tiles, int4_tiles
from llmctl.runtime.kernels.tuning.linear import LINEAR_TIERS
from llmctl.runtime.kernels.tuning.streaming import STREAM_TIERS
from tests.interpreter import mend_interpreter
from tests.kernel_cases import int4_case, nvfp4_case, random_tensor, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
F16 = torch.float16


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        mend_interpreter(monkeypatch)


@pytest.mark.parametrize(
    ("inputs", "group_size", "options", "tiles"),
    [
        (512, 128, {"smoothed": True}, Int4Tiles(2, 32, 2, 2, 3, 1024)),
        (192, 64, {"smoothed": True, "biased": True}, Int4Tiles(8, 32, 2, 2, 3)),
        (96, 32, {"biased": True}, Int4Tiles(16, 64, 1, 4, 3, 4096)),
        (256, 256, {"smoothed": True}, Int4Tiles(2, 16, 1, 1, 3)),
        (200, 48, {"shuffled": True, "smoothed": True}, Int4Tiles(8, 32, 1, 1, 3)),
        (512, 16, {}, Int4Tiles(2, 32, 2, 2, 3, 1024)),  # NVFP4.
        (176, 16, {"biased": True}, Int4Tiles(16, 64, 1, 4, 3)),
    ],
)
def test_every_path_computes_the_product_of_the_unpacked_codes(inputs, group_size, options, tiles):
    if group_size == 16:
        linear, matrix = nvfp4_case(72, inputs, F16, DEVICE, **options)
    else:
        linear, matrix = int4_case(72, inputs, group_size, F16, DEVICE, **options)
    x = random_tensor((3, inputs), F16, DEVICE)
    expected = x.float() @ matrix.T + (0 if linear.bias is None else linear.bias)
    assert relative_error(linear.dense(), matrix) < 1e-6
    assert relative_error(int4.linear(x, linear, tiles), expected) < 1e-3
    unpacked = F.linear(int4.arranged(x, linear), int4.unpacked(linear, F16), linear.bias)
    assert relative_error(unpacked, expected) < 1e-3
    gated = plain_ops.swiglu(expected, (1.0, 1.0), None)
    assert relative_error(int4.linear(x, linear, tiles, gate=True), gated) < 2e-3


@pytest.mark.parametrize("hopper", [False, True])
def test_start_up_meets_every_setting_that_a_run_can(hopper, monkeypatch):
    monkeypatch.setattr("llmctl.runtime.kernels.tuning.int4.is_hopper", lambda device: hopper)
    linear, _ = int4_case(8, 1024, 128, F16, DEVICE)
    for most in (2, 5, 100, 300, 600):
        warmed = {min(rows, most) for rows in (1, *STREAM_TIERS, *LINEAR_TIERS)}
        met, possible = (
            {int4_tiles(count, linear, False) for count in counts} for counts in (warmed, range(1, most + 1))
        )
        assert met == possible
