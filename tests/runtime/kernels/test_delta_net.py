"""The gated delta net: its reference against transformers, and its kernels against the reference."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.kernels.delta_net import ScanTiles, TokenTiles, delta_tiles
from llmctl.runtime.plugins.delta_net import GatedDeltaNet
from tests.delta_cases import EMPTY, delta_case, expected_of, kernel_errors
from tests.interpreter import mend_interpreter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
F32, F16 = torch.float32, torch.float16
SMALL = GatedDeltaNet(0, 1, 2, 16, 16, 4, 1e-6)
ODD = GatedDeltaNet(0, 2, 6, 12, 20, 3, 1e-5, qkv_gain=0.7, z_gain=1.3, b_gain=1.6, a_gain=0.8)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        mend_interpreter(monkeypatch)


@torch.no_grad()
def test_the_reference_is_transformers_layer_however_a_sequence_is_cut():
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    config = Qwen3_5TextConfig(hidden_size=24, linear_key_head_dim=12, linear_value_head_dim=20, **heads)
    layer, hidden = Qwen3_5GatedDeltaNet(config, 0), torch.randn(90, 24)
    layer.A_log.uniform_(-5, 1), layer.dt_bias.normal_(), layer.norm.weight.uniform_(0.5, 1.5)
    op = GatedDeltaNet(0, 2, 6, 12, 20, 4, config.rms_norm_eps)
    x = torch.cat([layer.in_proj_qkv(hidden), layer.in_proj_z(hidden)], dim=1)
    gates = torch.cat([layer.in_proj_b(hidden), layer.in_proj_a(hidden)], dim=1)
    step = delta_case(op, [], [(0, 1, 1)], dtype=F32, device="cpu")[1]._replace(
        conv_weight=layer.conv1d.weight[:, 0].T,
        decay_weight=torch.stack([layer.A_log.exp(), layer.dt_bias]),
        norm_weight=layer.norm.weight,
    )
    slot, start, expected = int(step.chunks[0, 3]), 0, layer(hidden[None])[0]
    for count, keep in [(2, 2), (1, 1), (70, 66), (5, 0), (5, 2), (1, 1), (18, 18)]:
        rows, out = slice(start, start + count), torch.empty(count, 120)
        tables = {"chunks": torch.tensor([[0, count, keep, slot]])}
        if count == 1:
            tables = {"decodes": torch.tensor([slot]), "chunks": step.chunks[:0]}
        positions = torch.arange(90)[rows]
        op.reference(out, x[rows], *step._replace(gates=gates[rows], positions=positions, **tables))
        torch.testing.assert_close(layer.out_proj(out), expected[rows], atol=1e-5, rtol=1e-4)
        start += keep
    assert start == 90


STEPS = {
    "decodes": ([0, 1, 2, 7], [], 0),
    "short chunks": ([5], [(9, 1, 1), EMPTY, (0, 5, 5), (2, 6, 2), (8, 3, 0)], 0),
    "prompts": ([3], [(0, 70, 70), EMPTY, (6, 1, 1), (1, 17, 17), (0, 16, 16)], 2),
    "long drafts": ([], [(5, 40, 19), (7, 20, 0), (0, 18, 1)], 0),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("op", "dtype", "limit"), [(SMALL, F32, 1e-5), (ODD, F16, 2e-3)])
def test_kernels(name, op, dtype, limit):
    decodes, chunks, padding = STEPS[name]
    x, step = delta_case(op, decodes, chunks, dtype=dtype, device=DEVICE, padding=padding)
    assert all(error < limit for error in kernel_errors(op, x, step, expected_of(op, x, step)))


def test_fp8_output():
    op = replace(SMALL, output_scale=0.004)  # Small enough for some outputs to saturate.
    x, step = delta_case(op, [4], [(3, 2, 2), (0, 20, 20)], dtype=F32, device=DEVICE, padding=1)
    assert all(error < 1e-3 for error in kernel_errors(op, x, step, expected_of(op, x, step)))


def test_more_chunks_and_tiles_than_programs():
    """Also more chunks than a program looks through at once, and a head's values in several parts."""
    op = replace(SMALL, num_value_heads=1, value_dim=32)
    chunks = [(2, 18, 17)] * 5 + [EMPTY] * 126 + [(0, 18, 1)] * 5 + [(4, 2, 1)] * 3
    x, step = delta_case(op, [], chunks, dtype=F16, device=DEVICE)
    tiles = delta_tiles(x)._replace(short=TokenTiles(4, lanes=2), scan=ScanTiles(16, 4, 2, lanes=2))
    errors = kernel_errors(op, x, step, expected_of(op, x, step), tiles)
    assert all(error < 2e-3 for error in errors)


def test_a_prompt_that_repeats_one_token():
    """Equal keys that are written at full strength and never decay are the triangular system's worst case."""
    x, step = delta_case(SMALL, [], [(0, 64, 64)], dtype=F16, device=DEVICE)
    x[:] = x[0].clone()
    step.gates[:, :2], step.gates[:, 2:] = 8.0, -12.0
    assert all(error < 5e-3 for error in kernel_errors(SMALL, x, step, expected_of(SMALL, x, step)))
