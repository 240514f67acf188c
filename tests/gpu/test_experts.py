"""Experts on a GPU: the kernels at real models' shapes, and whole models against `transformers`."""

import json
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F

from llmctl.bench.baseline import load_model
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.gemms.blocks import BlockGemm
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.experts import Encoding
from tests.expert_cases import GPU_TOLERANCES, SHAPES, experts_case, random_weights, routed_tokens
from tests.expert_models import tiny_experts
from tests.gpu.test_executor import scores_of, watch_compiler
from tests.kernel_cases import relative_error
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.runtime.weights.test_fp8_method import rounded
from tests.tiny_models import reference_greedy, reference_model

pytestmark = pytest.mark.gpu
GPU, BF16 = torch.device("cuda"), torch.bfloat16


@pytest.mark.parametrize(
    ("shape", "encoding"),
    [
        ("qwen3-30b", "FP8_BLOCKS"),
        ("qwen3-30b", "PLAIN"),
        ("qwen3.5-35b", "FP8_BLOCKS"),
        ("granite-1b", "FP8"),
        ("granite-1b", "FP8_DYNAMIC"),
        ("mixtral", "FP8"),
        ("gpt-oss-20b", "MXFP4"),
    ],
)
def test_real_shapes_match_float32_with_even_and_with_skewed_routing(shape, encoding):
    torch.manual_seed(0)
    plugin, state = experts_case(SHAPES[shape], Encoding[encoding], BF16, GPU)
    errors = []
    # For the average expert, so that each tier is reached.
    for rows in (0, 3, 15, 41, 203, *[601] * (encoding == "MXFP4")):
        for skewed in (False, True):
            # One hidden value that tips over can move a token by 2%, so small steps are judged together.
            count = rows * len(state[0]) // plugin.top_k + 1
            x = routed_tokens(count * cdiv(32, count), plugin, state, skewed=skewed)
            got, again, expected = torch.full_like(x, torch.nan), x.clone(), x.float()
            for out, step, same in zip(got.split(count), x.split(count), again.split(count), strict=True):
                plugin.kernel(out, step, *state)
                plugin.kernel(same, same, *state)
            plugin.reference(expected, x, *state)
            assert torch.equal(got, again)
            errors.append(relative_error(got, expected))
    print(shape, encoding, f"off by at most {max(errors):.4f}")
    assert all(error < GPU_TOLERANCES[Encoding[encoding]] for error in errors)


@pytest.mark.parametrize(("width", "depth"), [(5120, 2048), (2048, 4096)])
def test_dense_gemms_in_blocks_match_float32(width, depth):
    weights = random_weights(Encoding.FP8_BLOCKS, (1, 1, width, depth), BF16, GPU)
    linear = BlockLinear("", weights.weight[0, 0], scales=weights.block_scales[0, 0])
    for rows in (1, 7, 45, 201, 3001):
        x = torch.randn(rows, depth, dtype=BF16, device=GPU)
        assert relative_error(BlockGemm(BF16, GPU).plain(x, linear), linear.gemm(x, torch.float32)) < 5e-3


@pytest.mark.parametrize("name", ["qwen3_moe-mixed", "granitemoe"])
def test_float32_greedy_tokens_match_transformers(name, tmp_path):
    folder, prompts = tiny_experts(tmp_path, name), random_prompts([1, 300, 16, 129, 7, 64, 3])
    model, build = reference_model(folder), {"max_num_tokens": 128, "max_batch_size": 5}
    with closing(
        start(folder, dtype="float32", build=build, runtime={"kv_cache_config": {"max_tokens": 4096}})
    ) as executor:
        found = tokens_of(generate(executor, prompts, max_tokens=12))
    assert found == [reference_greedy(model, prompt, 12) for prompt in prompts]


def test_the_timed_path_agrees_with_transformers_and_compiles_nothing(tmp_path, monkeypatch):
    """Two layers of Qwen3-30B-A3B's shape may be as far from the peer as rounding to FP8 moves the peer."""
    config = json.loads((SHIPPED / "qwen3-30b-a3b-fp8/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    (tmp_path / RANDOM_WEIGHTS).write_text('{"seed": 0}')
    model = load_model(Checkpoint.open(tmp_path), torch.float32, GPU)
    model.set_experts_implementation("eager")

    def rounding(x, weight, bias=None, linear=F.linear):
        is_fp8 = len(weight) not in (config["num_experts"], config["vocab_size"])
        return linear(rounded(x, "dynamic", 128) if is_fp8 else x, weight, bias)

    build = {"max_batch_size": 256, "max_num_tokens": 4096, "max_seq_len": 1024}
    with closing(
        start(tmp_path, build=build, runtime={"kv_cache_config": {"max_tokens": 65536}})
    ) as executor:
        compiled = watch_compiler(monkeypatch)
        for batch, longest in [(1, 600), (30, 300), (250, 60)]:
            prompts = random_prompts([longest - at * 7 % longest for at in range(batch)], 151_936, batch)
            requests = generate(executor, prompts, max_tokens=160, temperature=1e3, seed=0, logprobs=True)[:2]
            got = torch.tensor([request.outputs[0].logprobs for request in requests])
            expected = torch.stack([scores_of(model, request) for request in requests])
            with monkeypatch.context() as patch:
                patch.setattr(F, "linear", rounding)
                noise = (torch.stack([scores_of(model, each) for each in requests]) - expected).std().item()
            error = (got - expected).square().mean().sqrt().item()
            print(f"batch {batch}: scores spread {expected.std():.3f}, off by {error:.3f}, FP8 {noise:.3f}")
            assert error < 1.4 * noise < 0.3 * expected.std()
        assert compiled == []
