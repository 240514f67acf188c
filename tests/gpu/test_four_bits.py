"""NVFP4 and INT4 experts on a GPU: kernels at real shapes, and two layers of NVIDIA's mixed Qwen3.6."""

import json

import pytest
import torch

pytest.importorskip("triton")

from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.backends import plain_ops
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.weights.experts import Encoding
from tests.engine_cases import PROMPTS, setup_for
from tests.expert_cases import GPU_TOLERANCES, SHAPES, experts_case, routed_tokens
from tests.format_cases import median_error
from tests.kernel_cases import nvfp4_case, random_tensor, relative_error

pytestmark = pytest.mark.gpu
BF16, F16, GPU = torch.bfloat16, torch.float16, torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("shape", "dtype", "counts"),
    [
        ((43008, 5376), BF16, (1, 16, 300, 1001)),
        ((5376, 21504), BF16, (1, 7, 100)),
        ((2048, 528), F16, (1, 33)),
    ],
)
def test_dense_nvfp4(shape, dtype, counts):
    """Gemma 4 31B's MLP, and a depth that ends within a span."""
    torch.manual_seed(0)
    (linear, matrix), ops = nvfp4_case(*shape, dtype, GPU), GpuOps(dtype, GPU)
    for count in counts:
        x = random_tensor((count, shape[1]), dtype, GPU)
        expected = x.float() @ matrix.T
        if shape[0] == 43008:
            got, expected = ops.gated_linear(x, linear, None), plain_ops.swiglu(expected, (1.0, 1.0), None)
        else:
            got = ops.linear(x, linear)
        assert relative_error(got, expected) < (8e-3 if dtype == BF16 else 1e-3), count


@pytest.mark.parametrize(
    ("shape", "encoding", "options", "loads"),
    [
        ("qwen3.5-35b", Encoding.NVFP4, {}, (0, 15, 41, 203)),
        ("qwen3-30b", Encoding.INT4, {}, (0, 15, 41, 203)),
        ("granite-1b", Encoding.INT4, {"group_size": 32}, (3,)),
    ],
)
def test_experts_match_float32_with_even_and_with_skewed_routing(shape, encoding, options, loads):
    torch.manual_seed(0)
    plugin, state = experts_case(SHAPES[shape], encoding, BF16, GPU, **options)
    errors = []
    for rows in loads:  # For the average expert, so that each tier is reached.
        for skewed in (False, True):
            x = routed_tokens(rows * len(state[0]) // plugin.top_k + 1, plugin, state, skewed=skewed)
            got, expected = torch.full_like(x, torch.nan), x.float()
            plugin.kernel(got, x, *state)
            plugin.reference(expected, x, *state)
            errors.append(relative_error(got, expected))
    print(shape, encoding.name, f"off by at most {max(errors):.4f}")
    assert max(errors) < GPU_TOLERANCES[encoding]


def test_a_mixed_model_gives_the_cpus_logits(tmp_path):
    """FP8 attention, with NVFP4 experts, shared expert and head, at Qwen3.6's widths."""
    config = json.loads((SHIPPED / "qwen3.6-35b-a3b-fp8/config.json").read_text())
    del config["quantization_config"]
    cut = {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention"] * 2,
        "num_experts": 8,
        "vocab_size": 4096,
    }
    config.get("text_config", config).update(cut)
    algos = {f"self_attn.{name}_proj": "FP8" for name in "qkvo"} | {"mlp.experts": "W4A16_NVFP4"}
    algos |= {f"mlp.shared_expert.{name}_proj": "W4A16_NVFP4" for name in ("gate", "up", "down")}
    layers = {f"model.layers.{at}.{name}": {"quant_algo": algos[name]} for at in range(2) for name in algos}
    declared = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers | {"lm_head": {"quant_algo": "NVFP4"}},
    }
    for name, content in (("config.json", config), (QUANT_CONFIG, declared), (RANDOM_WEIGHTS, {"seed": 0})):
        (tmp_path / name).write_text(json.dumps(content))
    got, expected = (
        TorchBackend(setup).forward(prompt_state(setup, PROMPTS)).float().cpu()
        for setup in (setup_for(tmp_path, BF16, GPU), setup_for(tmp_path))
    )
    print(f"off by {median_error(got, expected):.4f}")
    assert median_error(got, expected) < 0.1  # Rounding to FP8 magnifies bfloat16's.
