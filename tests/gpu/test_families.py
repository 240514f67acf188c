"""gpt-oss and Gemma 4 on a GPU: the kernels at their real shapes, and whole models against `transformers`."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from llmctl.bench.baseline import load_model
from llmctl.quant.memory import release_memory
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.backends import plain_ops
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.soft_cap import soft_cap
from llmctl.runtime.kernels.tuning.attention import prefill_tiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.experts import Encoding
from llmctl.runtime.weights.fp8 import FP8, narrow
from llmctl.runtime.weights.tensors import RandomTensors
from tests.expert_cases import GPU_TOLERANCES, Shape, experts_case, routed_tokens
from tests.expert_models import tiny_experts, tiny_mxfp4
from tests.gpu.test_executor import scores_of, watch_compiler
from tests.kernel_cases import attention_case, poisoned_output, random_tensor, relative_error
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy

pytestmark = pytest.mark.gpu
GPU, BF16 = torch.device("cuda"), torch.bfloat16
VOCAB = 10_000
GPT_OSS = PagedAttention(0, 64, 8, 64, learned_sinks=1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("op", "window", "cache_dtype"),
    [
        (GPT_OSS, 128, FP8),
        (GPT_OSS, 0, BF16),
        (PagedAttention(0, 32, 16, 256, 1e-6, v_gain=2.0, v_norm=1), 1024, FP8),
        (PagedAttention(0, 32, 4, 512, 1e-6, v_norm=1, k_as_v=1), 0, FP8),
        (PagedAttention(0, 16, 2, 512, 1e-6, v_norm=1, k_as_v=1), 0, BF16),
    ],
    ids=["gpt-oss sliding", "gpt-oss full", "31b sliding", "31b full", "26b full"],
)
def test_attention_kernels(op, window, cache_dtype):
    span = prefill_tiles(GPU, BF16, op.head_dim).span(op.num_heads // op.num_kv_heads)
    where = {"dtype": BF16, "cache_dtype": cache_dtype, "device": GPU, "window": (window, 0)}
    for decodes, chunks in (([1, 1700, 65], [(0, 1300), (1777, 45), (64, 2)]), (range(1, 150), [])):
        qkv, state = attention_case(op, decodes, chunks, span=span, **where)
        expected, got = poisoned_output(op, qkv).float(), poisoned_output(op, qkv)
        op.reference(expected, qkv, *state._replace(cache=state.cache.clone()))
        op.kernel(got, qkv, *state)
        assert relative_error(got[: len(decodes)], expected[: len(decodes)]) < 1e-2
        assert relative_error(got, expected) < 1e-2


@pytest.mark.parametrize("encoding", [Encoding.FP8, Encoding.PLAIN], ids=["FP8", "PLAIN"])
def test_gemmas_experts_with_even_and_with_skewed_routing(encoding):
    plugin, state = experts_case(Shape(2816, 704, 128, 8), encoding, BF16, GPU)
    plugin, state = replace(plugin, gelu=1, scaled_gates=1), [*state, torch.rand(128, device=GPU) + 0.5]
    for tokens, skewed in ((1, False), (45, True), (1001, False), (1001, True)):
        x = routed_tokens(tokens, plugin, state, skewed=skewed)
        got, expected = torch.full_like(x, torch.nan), x.float()
        plugin.kernel(got, x, *state)
        plugin.reference(expected, x, *state)
        assert relative_error(got, expected) < GPU_TOLERANCES[encoding]


def test_small_kernels():
    logits = random_tensor((5, 262_144), BF16, GPU, 20.0)
    assert relative_error(soft_cap(logits.clone(), 30.0), 30 * (logits.float() / 30).tanh()) < 3e-3
    x, residual, weight = (random_tensor(shape, BF16, GPU) for shape in [(77, 5376), (77, 5376), (5376,)])
    expected = plain_ops.add_norm(x.float(), residual.float(), weight, 1e-6, None, 0.3)
    for got, wanted in zip(add_norm(x, residual, weight, 1e-6, None, 0.3), expected, strict=True):
        assert relative_error(got, wanted) < 6e-3


@pytest.mark.parametrize("name", ["mxfp4", "gemma4-moe"])
def test_float32_greedy_tokens_match_transformers(name, tmp_path):
    folder = tiny_mxfp4(tmp_path) if name == "mxfp4" else tiny_experts(tmp_path, name)
    prompts, build = random_prompts([1, 300, 16, 129, 7]), {"max_num_tokens": 128, "max_batch_size": 4}
    runtime = {"kv_cache_config": {"max_tokens": 4096}}
    with closing(start(folder, dtype="float32", build=build, runtime=runtime)) as executor:
        found = tokens_of(generate(executor, prompts, max_tokens=12))
    model = load_model(Checkpoint.open(folder), torch.float32, torch.device("cpu"))
    assert found == [reference_greedy(model, prompt, 12) for prompt in prompts]


def rounding_to_fp8(x, weight, bias=None, linear=F.linear):
    """The inputs of all but the router and the head."""
    scale = RandomTensors.ACTIVATION_SCALE
    return linear(
        x if len(weight) in (128, VOCAB) else narrow(x, scale, FP8).to(x.dtype) * scale, weight, bias
    )


def with_small_keys(tensors, name, *rest, read=RandomTensors.read):
    """Gemma 4 does not scale its scores, so norms near 1 would leave each query a single key."""
    tensor = read(tensors, name, *rest)
    return tensor / 16 if name.endswith("k_norm.weight") else tensor


def peers_scores(folder, dtype, requests):
    """One copy of the model at a time, so that tests can share a GPU."""
    model = load_model(Checkpoint.open(folder), dtype, GPU)
    model.set_experts_implementation("eager")
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.float())
    scores = torch.cat([scores_of(model, request) for request in requests])
    del model
    release_memory()
    return scores


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "gemma-4-31b", "gemma-4-26b-a4b"])
def test_the_timed_path_agrees_with_transformers_and_compiles_nothing(shape, tmp_path, monkeypatch):
    """A layer of each kind may be as far from the peer as bfloat16, or for Gemma FP8, moves the peer."""
    config, fp8 = json.loads((SHIPPED / shape / "config.json").read_text()), "gemma" in shape
    config |= {"num_hidden_layers": 2, "vocab_size": VOCAB, "eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / RANDOM_WEIGHTS).write_text('{"seed": 0}')
    if fp8:
        (tmp_path / QUANT_CONFIG).write_text('{"quantization": {"quant_algo": "FP8"}}')
        monkeypatch.setattr(RandomTensors, "read", with_small_keys)
    build = {"max_batch_size": 64, "max_num_tokens": 4096, "max_seq_len": 2048}
    runtime, requests = {"kv_cache_config": {"max_tokens": 32768}}, []
    with closing(start(tmp_path, build=build, runtime=runtime)) as executor:
        compiled = watch_compiler(monkeypatch)
        for batch, longest, count in [(1, 1200, 640), (60, 300, 160)]:
            prompts = random_prompts([longest - at * 7 % longest for at in range(batch)], VOCAB, batch)
            requests += generate(executor, prompts, max_tokens=count, temperature=1e3, seed=0, logprobs=True)[
                :4
            ]
        assert compiled == []
    got = torch.tensor([score for request in requests for score in request.outputs[0].logprobs])
    expected = peers_scores(tmp_path, torch.float32, requests)
    monkeypatch.setattr(F, "linear", rounding_to_fp8 if fp8 else F.linear)
    rounded = peers_scores(tmp_path, BF16, requests)
    for name, rows in (("alone", slice(640)), ("batched", slice(640, None))):
        # Medians, since a token that goes to another expert is far off on either side.
        error, noise = ((each - expected)[rows].abs().median().item() for each in (got, rounded))
        print(f"{name}: scores spread {expected.std():.3f}, off by {error:.3f}, the peer by {noise:.3f}")
        assert error < 1.4 * noise < 0.3 * expected.std()
