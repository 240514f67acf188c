"""Qwen3.5 on a GPU: its kernels at the real shapes, and whole models against `transformers`."""

import json
from contextlib import ExitStack, closing

import pytest
import torch

from llmctl.bench.baseline import load_model
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.kernels.quantize import quantize
from llmctl.runtime.kernels.tuning.attention import prefill_tiles
from llmctl.runtime.plugins.gated_sum import GatedSum
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8, narrow
from llmctl.runtime.weights.tensors import RandomTensors
from tests.delta_cases import EMPTY, QWEN_27B, QWEN_35B, RAGGED, delta_case, expected_of, kernel_errors
from tests.gpu.test_executor import scores_of, watch_compiler
from tests.hybrid_models import rounding_inputs_by_block, tiny_hybrid
from tests.kernel_cases import attention_case, poisoned_output, random_tensor, relative_error
from tests.runtime.helpers import NGRAM, generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy, reference_model

pytestmark = pytest.mark.gpu
GPU, BF16 = torch.device("cuda"), torch.bfloat16
VOCAB = 10_000


@pytest.mark.parametrize("op", [QWEN_27B, QWEN_35B], ids=["27B", "35B"])
def test_delta_net_kernels_at_real_shapes(op):
    torch.manual_seed(0)
    crowded = [(3, 20, 18)] * 12 + [EMPTY] * 120 + [(9, 1, 1)] * 10
    for decodes, chunks in (RAGGED, ([], crowded)):
        x, step = delta_case(op, decodes, chunks, dtype=BF16, device=GPU, padding=3)
        errors = kernel_errors(op, x, step, expected_of(op, x, step))
        print(f"output off by {errors[0]:.4f}, the worst state by {errors[1]:.4f}")
        assert all(error < 6e-3 for error in errors)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (PagedAttention(0, 24, 4, 256, 1e-6, gate_gain=1.5), {"cache_dtype": FP8, "rotated": 64}),
        (PagedAttention(0, 16, 2, 256, 1e-6, gate_gain=1.0), {"cache_dtype": BF16, "rotated": 64}),
        (PagedAttention(0, 8, 4, 256, 1e-6), {"cache_dtype": BF16, "window": (200, 0)}),
    ],
    ids=["27B", "35B", "gemma3"],
)
def test_attention_kernels_with_wide_heads(op, options):
    torch.manual_seed(0)
    span = prefill_tiles(GPU, BF16, op.head_dim).rows // (op.num_heads // op.num_kv_heads)
    for decodes, chunks in (([1, 700, 65], [(0, 300), (777, 45), (64, 2)]), (range(1, 150), [])):
        qkv, state = attention_case(op, decodes, chunks, span=span, dtype=BF16, device=GPU, **options)
        expected, got = poisoned_output(op, qkv).float(), poisoned_output(op, qkv)
        op.reference(expected, qkv, *state._replace(cache=state.cache.clone()))
        op.kernel(got, qkv, *state)
        assert relative_error(got, expected) < 1e-2


def test_small_kernels():
    x, y, gates = (random_tensor((37, width), BF16, GPU) for width in (5120, 5120, 1))
    assert torch.equal(quantize(x, 2**-8).float(), narrow(x, 2**-8, BF16).float())
    expected = torch.empty_like(x, dtype=torch.float32)
    GatedSum().reference(expected, x, y, gates)
    GatedSum().kernel(x, x, y, gates)
    assert relative_error(x, expected) < 3e-3


@pytest.mark.parametrize(
    "runtime",
    [{}, NGRAM],
    ids=["plain", "ngram"],
)
def test_float32_greedy_tokens_match_transformers(runtime, tmp_path):
    """The second round starts from snapshots."""
    folder = tiny_hybrid(tmp_path, moe=not runtime, vocab_size=16, eos_token_id=None)
    prompts, model = random_prompts([1, 300, 16, 129, 7, 70, 3], 16), reference_model(folder)
    expected = [reference_greedy(model, prompt, 12) for prompt in prompts]
    build, runtime = (
        {"max_num_tokens": 128, "max_batch_size": 5},
        {"kv_cache_config": {"max_tokens": 4096}, **runtime},
    )
    with closing(start(folder, dtype="float32", build=build, runtime=runtime)) as executor:
        for _ in range(2):
            requests = generate(executor, prompts, max_tokens=12)
            assert tokens_of(requests) == expected
        assert requests[1].cached_tokens


def rounding_inputs_by_tensor(model):
    hooks, scale = ExitStack(), RandomTensors.ACTIVATION_SCALE
    for name, module in model.named_modules():
        if name.endswith(RandomTensors.QUANTIZED):
            hook = module.register_forward_pre_hook(lambda _, x: narrow(x[0], scale, FP8).float() * scale)
            hooks.enter_context(hook)
    return hooks


@pytest.mark.parametrize("shape", ["qwen3.5-27b", "qwen3.6-35b-a3b-fp8"])
def test_the_timed_path_agrees_with_transformers_and_compiles_nothing(shape, tmp_path, monkeypatch):
    """A layer of each kind may be as far from the peer as rounding to FP8 moves the peer."""
    config = json.loads((SHIPPED / shape / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": VOCAB, "eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / RANDOM_WEIGHTS).write_text('{"seed": 0}')
    in_blocks = "quantization_config" in config
    if not in_blocks:
        (tmp_path / QUANT_CONFIG).write_text('{"quantization": {"quant_algo": "FP8"}}')
    model = load_model(Checkpoint.open(tmp_path), torch.float32, GPU)
    model.set_experts_implementation("eager")
    build = {"max_batch_size": 64, "max_num_tokens": 4096, "max_seq_len": 1024}
    with closing(
        start(tmp_path, build=build, runtime={"kv_cache_config": {"max_tokens": 32768}})
    ) as executor:
        compiled = watch_compiler(monkeypatch)
        for batch, longest in [(1, 600), (60, 300)]:
            prompts = random_prompts([longest - at * 7 % longest for at in range(batch)], VOCAB, batch)
            requests = generate(executor, prompts, max_tokens=160, temperature=1e3, seed=0, logprobs=True)[:2]
            got = torch.tensor([request.outputs[0].logprobs for request in requests])
            expected = torch.stack([scores_of(model, request) for request in requests])
            with rounding_inputs_by_block() if in_blocks else rounding_inputs_by_tensor(model):
                noise = (torch.stack([scores_of(model, each) for each in requests]) - expected).std().item()
            error = (got - expected).square().mean().sqrt().item()
            print(f"batch {batch}: scores spread {expected.std():.3f}, off by {error:.3f}, FP8 {noise:.3f}")
            assert error < 1.4 * noise < 0.3 * expected.std()
        assert compiled == []
