"""The experts' kernels against the plugin's reference: in the interpreter on a CPU, compiled on a GPU."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.kernels import expert_tiles
from llmctl.runtime.kernels import experts as launcher
from llmctl.runtime.kernels.expert_tiles import ExpertTiles, GemmTiles, GemvTiles, RouterTiles
from llmctl.runtime.kernels.gemms.blocks import BlockGemm
from llmctl.runtime.kernels.routing import Router, route
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.experts import Encoding
from tests.expert_cases import GPU_TOLERANCES, Shape, experts_case, random_weights, routed_tokens
from tests.interpreter import mend_interpreter
from tests.kernel_cases import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
F32, F16 = torch.float32, torch.float16
ROUTER = RouterTiles(16, 16, 2, 2, 16)
RAGGED = Shape(160, 160, 5, 2)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        mend_interpreter(monkeypatch)


def error_of(plugin, state, x):
    got, expected = torch.full_like(x, torch.nan), torch.empty_like(x, dtype=F32)
    plugin.kernel(got, x, *state)
    plugin.reference(expected, x, *state)
    return relative_error(got, expected)


def tolerance(encoding, dtype):
    if encoding.name.startswith("FP8"):
        return GPU_TOLERANCES[encoding] if DEVICE == "cuda" else 2e-3
    return 1e-5 if dtype == F32 else 1e-3


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize(("tokens", "dtype", "limit"), [(1, F16, 0.0), (19, F32, 1.5)])
def test_each_encoding_with_sizes_that_fill_no_tile(encoding, tokens, dtype, limit):
    plugin, state = experts_case(
        RAGGED._replace(limit=limit), encoding, dtype, DEVICE, renormalize=tokens > 1
    )
    assert error_of(plugin, state, routed_tokens(tokens, plugin, state)) < tolerance(encoding, dtype)


def test_one_token_in_mxfp4_with_biases_and_more_spans_than_slices(monkeypatch):
    monkeypatch.setattr(expert_tiles, "MXFP4_GEMVS", (GemvTiles(64, 1), GemvTiles(32, 4)))
    plugin, state = experts_case(Shape(160, 160, 5, 4, 1.5), Encoding.MXFP4, F16, DEVICE)
    assert error_of(plugin, state, routed_tokens(1, plugin, state)) < 1e-3


@pytest.mark.parametrize(("hidden", "gelu"), [(384, 0), (512, 1)])
def test_many_rows_in_whole_blocks(hidden, gelu, monkeypatch):
    plugin, state = experts_case(Shape(hidden, 256, 5, 2), Encoding.FP8_BLOCKS, F16, DEVICE)
    tiles = expert_tiles.expert_tiles(75, 2, *plugin.weights(*state)[2:], F16)
    blocks = (expert_tiles.BlockTiles(64, 4, 2),) * 2
    monkeypatch.setattr(launcher, "expert_tiles", lambda *_: tiles._replace(blocks=blocks))
    monkeypatch.delattr(launcher, "grouped_gemm")
    x = routed_tokens(75, plugin, state, skewed=True)
    assert error_of(replace(plugin, gelu=gelu), state, x) < tolerance(Encoding.FP8_BLOCKS, F16)


def test_gelu_and_scaled_gates():
    plugin, state = experts_case(RAGGED, Encoding.PLAIN, F32, DEVICE)
    plugin, state = replace(plugin, gelu=1, scaled_gates=1), [*state, torch.rand(5, device=DEVICE) + 0.5]
    assert error_of(plugin, state, routed_tokens(3, plugin, state)) < 1e-5


@pytest.mark.parametrize(
    ("encoding", "tiles"),
    [
        (Encoding.PLAIN, GemmTiles(64, 128, 64, 4, 2, tma=True)),
        (Encoding.FP8, GemmTiles(16, 128, 128, 4, 2)),
        (Encoding.FP8_BLOCKS, GemmTiles(16, 128, 256, 4, 2)),
        (Encoding.FP8_BLOCKS, GemmTiles(64, 128, 128, 8, 2, tma=True)),
        (Encoding.MXFP4, GemmTiles(32, 128, 128, 4, 2)),
    ],
)
def test_overloaded_and_empty_experts(encoding, tiles, monkeypatch):
    monkeypatch.setattr(launcher, "expert_tiles", lambda *_: ExpertTiles(ROUTER, tiles, tiles))
    plugin, state = experts_case(RAGGED, encoding, F16, DEVICE)
    x = routed_tokens(tiles.rows + 3, plugin, state, skewed=True)
    counts = plugin.route(x, state[0], None)[1].flatten().bincount(minlength=5).tolist()
    assert (counts[0], counts[1], counts[4]) == (0, len(x), 0)
    assert error_of(plugin, state, x) < tolerance(encoding, F16)


@pytest.mark.parametrize("group_size", [32, 64])
def test_int4_with_several_groups_in_a_span(group_size):
    plugin, state = experts_case(RAGGED, Encoding.INT4, F16, DEVICE, group_size=group_size)
    assert error_of(plugin, state, routed_tokens(3, plugin, state)) < tolerance(Encoding.INT4, F16)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_routes_list_each_assignment_once_whatever_the_rows_hold():
    plugin, state = experts_case(Shape(64, 16, 20, 3), Encoding.PLAIN, F32, DEVICE)
    router, _, gate_up, _ = plugin.weights(*state)
    x = routed_tokens(37, plugin, state)
    x[0], x[1], x[2] = 0.0, torch.nan, torch.inf
    routes, _, _ = route(x, Router(router, None, 3, True), gate_up, ROUTER)
    choices = torch.full((37 * 3,), -1, device=DEVICE)
    for expert, count in enumerate(routes.counts.tolist()):
        choices[routes.members[expert, :count]] = expert
    gates, expected = plugin.route(x[3:], router, None)
    assert routes.counts.sum() == len(choices)
    assert choices.view(37, 3).tolist() == [[0, 1, 2]] * 3 + expected.tolist()
    assert routes.choices.flatten().tolist() == choices.tolist()
    torch.testing.assert_close(routes.gates[3:], gates)


def test_a_tokens_result_is_the_same_in_any_company_and_in_place():
    plugin, state = experts_case(Shape(64, 32, 4, 3), Encoding.PLAIN, F16, DEVICE)
    x = routed_tokens(9, plugin, state)
    together, others = torch.empty_like(x), x.flip(0)
    others[:4] = torch.nan
    plugin.kernel(together, x, *state)
    plugin.kernel(others, others, *state)
    assert torch.equal(others.flip(0)[:5], together[:5])


@pytest.mark.parametrize(
    ("rows", "width", "depth", "biased"),
    [(1, 144, 384, True), (1, 130, 304, False), (3, 144, 304, True), (70, 256, 256, False)],
)
def test_a_dense_gemm_in_blocks(rows, width, depth, biased):
    weights = random_weights(Encoding.FP8_BLOCKS, (1, 1, width, depth), F16, DEVICE)
    bias = torch.randn(width, device=DEVICE).half() if biased else None
    linear = BlockLinear("", weights.weight[0, 0], bias, scales=weights.block_scales[0, 0])
    x = (torch.randn(rows, depth, device=DEVICE) * torch.logspace(1, -2, depth, device=DEVICE)).half()
    x[0, 128:256] = 0
    got = BlockGemm(F16, x.device).plain(x, linear)
    assert relative_error(got, linear.gemm(x, F32)) < (3e-3 if DEVICE == "cuda" else 1e-3)


def test_one_token_skips_the_grouped_gemm(monkeypatch):
    monkeypatch.delattr(launcher, "grouped_gemm")
    plugin, state = experts_case(Shape(384, 256, 5, 3), Encoding.FP8_BLOCKS, F16, DEVICE, renormalize=False)
    assert error_of(plugin, state, routed_tokens(1, plugin, state)) < 2e-3
