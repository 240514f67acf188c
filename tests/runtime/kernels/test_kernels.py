"""Each Triton kernel against its plain reference: in the interpreter on a CPU, compiled on a GPU."""

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.backends import plain_ops
from llmctl.runtime.executor.sampler import penalize_reference, sample_reference
from llmctl.runtime.kernels.activation import swiglu
from llmctl.runtime.kernels.common import new_rows
from llmctl.runtime.kernels.linear import linear
from llmctl.runtime.kernels.lora import Gate, lora
from llmctl.runtime.kernels.lora_args import SPLIT_ROWS
from llmctl.runtime.kernels.lora_linear import lora_linear
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.quantize import quantize
from llmctl.runtime.kernels.sampling import penalize, sample
from llmctl.runtime.kernels.soft_cap import soft_cap
from llmctl.runtime.kernels.token_scales import quantize_tokens
from llmctl.runtime.kernels.tuning.attention import prefill_tiles
from llmctl.runtime.kernels.tuning.linear import LinearTiles
from llmctl.runtime.kernels.tuning.lora import (
    ADAPTED_TIERS,
    FEW_ROWS,
    AdaptedTiles,
    ShrinkTiles,
    shrink_tiles,
)
from llmctl.runtime.plugins.gated_sum import GatedSum
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.weights import activations
from llmctl.runtime.weights.fp8 import FP8, narrow
from tests.interpreter import mend_interpreter
from tests.kernel_cases import (
    attention_case,
    poisoned_output,
    random_tensor,
    relative_error,
    sampling_settings,
)
from tests.lora_cases import lora_case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
F32, F16 = torch.float32, torch.float16


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        mend_interpreter(monkeypatch)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("dtype", "scale", "limit"), [(F32, None, 1e-6), (F16, None, 1e-3), (F32, 0.004, 1e-3)]
)
def test_add_norm(first, dtype, scale, limit):
    x, residual, weight = (random_tensor(shape, dtype, DEVICE) for shape in [(5, 576), (5, 576), (576,)])
    x = None if first else x
    numbers = 1e-5, scale, 1.0 if scale else 0.25
    expected = plain_ops.add_norm(x, residual, weight, *numbers)
    for got, wanted in zip(add_norm(x, residual.clone(), weight, *numbers), expected, strict=True):
        assert got.dtype == wanted.dtype
        assert relative_error(got, wanted) < limit


def test_quantize_tokens():
    x = random_tensor((4, 576), F16, DEVICE) * torch.tensor(
        [[0], [1e-3], [1], [900]], dtype=F16, device=DEVICE
    )
    for got, wanted in zip(quantize_tokens(x), activations.quantize_tokens(x), strict=True):
        assert relative_error(got, wanted) < 5e-3


@pytest.mark.parametrize(
    ("dtype", "scale", "limit"), [(F32, None, 1e-6), (F16, None, 1e-3), (F32, 0.01, 1e-3)]
)
@pytest.mark.parametrize("gelu", [False, True])
def test_swiglu(dtype, scale, limit, gelu):
    inputs = (random_tensor((3, 2 * 2500), dtype, DEVICE), (1.0, 3.0), scale, gelu)
    assert relative_error(swiglu(*inputs), plain_ops.swiglu(*inputs)) < limit


def test_gated_sum_in_place():
    x, y, gates = (random_tensor((3, width), F16, DEVICE) for width in (2500, 2500, 1))
    expected = torch.empty_like(x, dtype=F32)
    GatedSum().reference(expected, x, y, gates)
    GatedSum().kernel(x, x, y, gates)
    assert relative_error(x, expected) < 1e-3


def test_soft_cap():
    x = random_tensor((3, 2500), F32, DEVICE) * torch.tensor([[1], [30], [300]], device=DEVICE)
    torch.testing.assert_close(soft_cap(x.clone(), 30.0), 30 * (x / 30).tanh(), atol=2e-5, rtol=0)


def test_quantize_rounds_and_saturates():
    x = random_tensor((3, 900), F16, DEVICE)
    assert torch.equal(quantize(x, 0.004).float(), narrow(x, 0.004, F16).float())


@pytest.mark.parametrize(
    ("op", "window", "dtype", "cache_dtype", "limit"),
    [
        (PagedAttention(0, 4, 2, 16, q_gain=2.0, v_gain=3.0), (0, 0), F32, F32, 1e-5),
        (PagedAttention(0, 6, 2, 24, qk_norm_eps=1e-6, k_gain=2.0), (21, 0), F32, F32, 1e-5),
        (PagedAttention(0, 2, 1, 16), (9, 18), F32, F32, 1e-5),
        (PagedAttention(0, 2, 2, 32), (0, 0), F16, F16, 3e-3),
        (PagedAttention(0, 3, 1, 64, k_scale=0.5, v_scale=0.25), (0, 0), F16, FP8, 5e-3),
        (PagedAttention(0, 4, 1, 32, k_scale=0.5, output_scale=0.01), (40, 3), F32, FP8, 1e-2),
        (PagedAttention(0, 6, 2, 24, qk_norm_eps=1e-6, gate_gain=1.5), (0, 0), F32, F32, 1e-5),
        (PagedAttention(0, 4, 2, 16, learned_sinks=1), (21, 0), F32, F32, 1e-5),
        (
            PagedAttention(0, 3, 1, 24, 0.5, k_gain=2.0, v_gain=2.0, v_norm=1, k_as_v=1),
            (0, 0),
            F32,
            F32,
            1e-5,
        ),
    ],
)
@pytest.mark.parametrize("kind", ["mixed", "decodes", "trees"])
def test_paged_attention(op, window, dtype, cache_dtype, limit, kind, monkeypatch):
    tiles = prefill_tiles(torch.device(DEVICE), dtype, op.head_dim)
    if op.k_as_v:  # The model that has this also has heads so wide that programs share a span.
        tiles = tiles._replace(pieces=2)
        monkeypatch.setattr("llmctl.runtime.kernels.attention.prefill_tiles", lambda *_: tiles)
    span = tiles.span(op.num_heads // op.num_kv_heads)
    decodes, chunks = {
        "mixed": ([1, 83], [(0, 120), (77, 45), (16, 2)]),
        "decodes": ([1, 16, 17, 90, 5, 64, 65, 7, 31], []),
        "trees": ([], [(70, 1), (60, 45)]),
    }[kind]
    where = {"page": 16, "dtype": dtype, "cache_dtype": cache_dtype, "device": DEVICE, "window": window}
    rotated = 8 if op.gate_gain else op.head_dim  # The model with a gate also has a partial RoPE.
    qkv, state = attention_case(op, decodes, chunks, span=span, rotated=rotated, **where)
    if kind == "trees":  # After a trunk of five rows, branches of four that each see a part of it.
        forks = [(0, 0)] * 6 + [(1 + row // 4 % 5, 5 + row // 4 * 4) for row in range(40)]
        state = state._replace(trees=torch.tensor(forks, dtype=torch.int32, device=DEVICE))
        state.positions[6:] = 60 + state.trees[6:, 0] + torch.arange(40, device=DEVICE) % 4
    expected, got = poisoned_output(op, qkv), poisoned_output(op, qkv)
    plain = state._replace(cache=state.cache.clone())
    op.reference(expected, qkv, *plain)
    op.kernel(got, qkv, *state)
    assert relative_error(state.cache, plain.cache) < limit
    assert relative_error(got, expected) < limit


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", [F16, FP8])
@pytest.mark.parametrize(
    ("count", "tiles"),
    [
        (3, LinearTiles(16, 32, 64, 4, 2, band=1)),
        (150, LinearTiles(64, 64, 64, 4, 2, band=2, resident=1)),
    ],
)
def test_linear(gated, dtype, count, tiles):
    x, weight = random_tensor((count, 128), dtype, DEVICE), random_tensor((192, 128), dtype, DEVICE)
    product = x.float() @ weight.float().T
    scales = (0.1, 0.3) if gated else (0.1,)
    expected = plain_ops.swiglu(product, scales, None) if gated else product * 0.1
    assert relative_error(linear(x, weight, scales, F16, tiles), expected) < 2e-3


@pytest.mark.parametrize("count", [20, 128, 150])
def test_what_lies_beyond_an_inputs_rows_changes_nothing(count):
    x, weight = random_tensor((count, 128), FP8, DEVICE), random_tensor((64, 128), FP8, DEVICE)
    roomy, tiles = new_rows(x, 128, FP8), LinearTiles(64, 64, 64, 4, 2, band=2)
    roomy.untyped_storage().fill_(0x7F)  # NaN
    assert torch.equal(*(linear(each, weight, (0.1,), F16, tiles) for each in (x, roomy.copy_(x))))


def sample_by(rows, logits, settings):
    """With few rows, each is spread over several programs."""
    return torch.cat([sample(*each) for each in zip(logits.split(rows), settings.split(rows), strict=True)])


@pytest.mark.parametrize(("vocab", "dtype", "rows"), [(50, F32, 27), (5000, F16, 27), (9000, F16, 2)])
def test_sampling_matches_token_for_token(vocab, dtype, rows):
    options = [
        {},
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 1e-9},
        {"top_k": 20, "top_p": 0.8, "temperature": 3.0},
        {"min_p": 0.2, "temperature": 2.0},
        {"top_k": 4500},
    ]
    params = [SamplingParams(**option, logprobs=True) for option in options * 3]
    logits = random_tensor((len(params), vocab), dtype, DEVICE, 2.0)
    logits[:, 3] = -torch.inf
    logits[0, [9, 30, -1]] = logits[9, [-1, vocab // 2]] = 50  # A tie goes to the first.
    settings = sampling_settings(params, vocab, DEVICE)
    got = sample_by(rows, logits, settings)
    expected = sample_reference(logits, settings)
    assert got[:, 0].tolist() == expected[:, 0].tolist()
    torch.testing.assert_close(got.view(F32)[:, 1], expected.view(F32)[:, 1], atol=1e-4, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("options", [{}, {"top_k": 5, "top_p": 0.5, "logprobs": True}])
def test_a_draw_from_logits_that_are_not_finite_says_so(options):
    logits = random_tensor((5, 5000), F16, DEVICE, 2.0)
    logits[0, 4500], logits[1, 7], logits[2], logits[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    settings = sampling_settings([SamplingParams(**options)] * 5, 5000, DEVICE)
    for draws in (
        sample(logits, settings),
        sample_by(1, logits, settings),
        sample_reference(logits, settings),
    ):
        assert draws[:4, 0].tolist() == [0] * 4
        assert str(draws.view(F32)[:4, 1].tolist()) == "[nan, nan, nan, -inf]"
        assert draws.view(F32)[4, 1].isfinite()


def test_penalties():
    scores, slots = random_tensor((3, 5000), F32, DEVICE, 2.0), torch.tensor([3, 0, 1], device=DEVICE)
    counts = random_tensor((4, 5000), F32, DEVICE, 1.0).to(torch.int16).clamp(min=-1)
    penalties = torch.tensor([[1.5, 0.25, 0.5], [1, 0, 0], [0.5, -1, 0]], device=DEVICE)
    got, expected = scores.clone(), scores.clone()
    penalize(got, counts, slots, penalties)
    penalize_reference(expected, counts, slots, penalties)
    torch.testing.assert_close(got, expected)
    assert (got != scores).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("count", "depth", "widths", "ranks", "dtype", "source_dtype", "limit"),
    [
        (5, 64, [64, 24, 24], [4, 20], F32, F32, 1e-5),
        (70, 1100, [40], [30, 7, 50, 64], F16, FP8, 2e-3),
        (300, 96, [136, 136], [16, 64], F16, F16, 2e-3),
        (3, 64, [64], [], F32, F32, 1e-9),
    ],
)
def test_lora(count, depth, widths, ranks, dtype, source_dtype, limit):
    op, y, state = lora_case(count, depth, widths, ranks, dtype, source_dtype, DEVICE)
    expected, before = torch.empty_like(y, dtype=F32), y.clone()
    op.reference(expected, y, *state)
    op.kernel(y, y, *state)
    assert relative_error(y, expected) < limit
    assert torch.equal(y[state.owners == 0], before[state.owners == 0])
    assert not ranks or relative_error(before, expected) > 0.3


@pytest.mark.parametrize(
    ("count", "scale", "gelu", "limit"), [(20, None, True, 2e-3), (260, 0.05, False, 1e-2)]
)
def test_lora_with_the_gate(count, scale, gelu, limit):
    op, y, state = lora_case(count, 64, [136, 136], [30, 50], F16, F16, DEVICE)
    whole, out = torch.empty_like(y, dtype=F32), y.new_empty((count, 136), dtype=FP8 if scale else F16)
    op.reference(whole, y, *state)
    lora(op, out, y, state, Gate(1.5, 0.5 / (scale or 1), gelu))
    assert relative_error(out, plain_ops.swiglu(whole, (1.5, 0.5), scale, gelu)) < limit


@pytest.mark.parametrize(
    ("count", "widths", "ranks", "gate"),
    [
        (5, [128, 64, 64], [4, 20], None),
        (150, [64], [64, 30, 60], None),
        (70, [96, 96], [30, 50], Gate(1.5, 0.5, gelu=True)),
        (3, [64], [], None),
    ],
)
def test_lora_inside_the_product(count, widths, ranks, gate):
    op, y, state = lora_case(count, 384, widths, ranks, F16, FP8, DEVICE)
    weight, expected = random_tensor((sum(widths), 384), FP8, DEVICE), torch.empty_like(y, dtype=F32)
    op.reference(expected, state.source.float() @ weight.float().T * 0.02, *state)
    expected = plain_ops.swiglu(expected, gate[:2], None, gate.gelu) if gate else expected
    tiles = AdaptedTiles(ShrinkTiles(32, 32, 64, 4, 4, 2), LinearTiles(64, 64, 128, 4, 2, 2))
    assert relative_error(lora_linear(op, weight, 0.02, state, F16, tiles, gate), expected) < 3e-3


def test_every_tiers_partial_sums_fit_the_workspace():
    for rows, tiers in ADAPTED_TIERS.items():
        assert all(shrink.splits == 1 or shrink.splits * rows <= SPLIT_ROWS for shrink, _ in tiers)
    assert shrink_tiles(FEW_ROWS, 2**20, F16).splits * FEW_ROWS <= SPLIT_ROWS
