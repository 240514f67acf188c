"""Hopper's decode kernel with no GPU: its source on a stand-in for Gluon."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.kernels.hopper_decode import launch
from llmctl.runtime.kernels.tuning import attention as tuning
from llmctl.runtime.weights.fp8 import FP8
from tests.decode_cases import LOADS, MODELS, decode_errors
from tests.gluon_stand_in import STAND_INS, Kernel

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu/ runs the kernel itself")


def unpack(words, dtype, zipped, constants):
    """What the kernel's PTX does to two words, which are neighbours in a key unless they are zipped."""
    count = constants.PACKED
    values = words.contiguous().view(FP8 if count == 4 else dtype).to(dtype)
    return values if zipped else values.unflatten(2, (-1, count, 2)).transpose(3, 4)


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize(("op", "options"), MODELS.values(), ids=MODELS)
def test_a_step_of_decodes(op, options, load, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(STAND_INS, "_unpack", unpack)
    monkeypatch.setattr(tuning, "is_hopper", lambda device: True)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 18)
    monkeypatch.setattr(
        launch, "hopper_decode_attention_kernel", Kernel(launch.hopper_decode_attention_kernel)
    )
    monkeypatch.setattr("llmctl.runtime.kernels.attention.rope_cache_kernel", None)
    op = replace(op, num_heads=2 * op.num_heads // op.num_kv_heads, num_kv_heads=2)
    errors = decode_errors(op, load, dtype=torch.float16, device="cpu", **options)
    assert all(error < 3e-3 for error in errors), errors
