"""Hopper's prefill kernel with no GPU: its source on a stand-in for Gluon, and what it compiles to."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.kernels.hopper_prefill import launch
from llmctl.runtime.kernels.tuning import attention as tuning
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from tests.gluon_stand_in import STAND_INS, Kernel
from tests.interpreter import mend_interpreter
from tests.kernel_cases import attention_errors

CASES = {
    "FP8 output": (PagedAttention(0, 4, 1, 128, k_scale=0.5, v_scale=2.0, output_scale=0.01), {}),
    "split queries": (PagedAttention(0, 4, 1, 128, q_gain=3.0), {}),
    "learned sinks": (PagedAttention(0, 16, 2, 64, learned_sinks=1), {"window": (128, 0)}),
    "norm, gate, partial RoPE": (
        PagedAttention(0, 4, 2, 256, 0.5, q_gain=2.0, gate_gain=1.5),
        {"rotated": 64},
    ),
    "groups of 7, small blocks": (PagedAttention(0, 7, 1, 64, q_gain=2.0), {"page": 16, "window": (150, 4)}),
    "16 bits, large blocks": (PagedAttention(0, 6, 2, 128), {"page": 256, "cache_dtype": torch.float16}),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu/ runs the kernel itself")
@pytest.mark.parametrize(("op", "options"), CASES.values(), ids=CASES)
def test_ragged_chunks_beside_a_decode_and_padding(op, options, monkeypatch):
    torch.manual_seed(0)
    mend_interpreter(monkeypatch)
    monkeypatch.setattr(tuning, "is_hopper", lambda device: True)
    monkeypatch.setitem(STAND_INS, "by_row_unless_ones", lambda sums, factors, _: sums * factors[:, None])
    monkeypatch.setattr(launch, "hopper_prefill_kernel", Kernel(launch.hopper_prefill_kernel))
    monkeypatch.setattr("llmctl.runtime.kernels.attention.prefill_attention_kernel", None)
    group, cpu = op.num_heads // op.num_kv_heads, torch.device("cpu")
    span = tuning.prefill_tiles(cpu, torch.float16, op.head_dim).span(group)
    options = {"dtype": torch.float16, "cache_dtype": FP8, "device": "cpu", "span": span} | options
    errors = attention_errors(op, [70], [(0, 19), (620, 45), (64, 2), (255, 1), (383, 3)], **options)
    assert all(error < (2e-2 if op.output_scale else 3e-3) for error in errors), errors


@pytest.mark.heavy
def test_it_compiles_and_fits():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = """
from tools import other_gpus
found = list(other_gpus.variants(90, ["auto"], once=True))
assert {"hopper_prefill_kernel", "hopper_decode_attention_kernel"} <= {it.kernel for it in found}
assert not (faults := [it for it in found if it.error or it.shared > 232_448]), faults
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], env=environment, check=True)
