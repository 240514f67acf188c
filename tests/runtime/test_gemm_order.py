"""Which weights a GEMM may fetch ahead."""

from itertools import pairwise

import torch

from llmctl.api.self_test.cases import LLAMA, QWEN_MOE, Case
from llmctl.api.self_test.kernels import setup_for
from llmctl.runtime.backends.gemm_order import gemm_order, successors
from llmctl.runtime.backends.torch_backend import TorchBackend


def model_of(config, folder):
    case = Case("", config | {"num_hidden_layers": 2})
    return TorchBackend(setup_for(case, folder / "model", torch.device("cpu"), torch.float32)).model


def gemms_of(layer):
    return [layer.mixer.qkv, layer.mixer.out, layer.feed_forward.gate_up, layer.feed_forward.down]


def test_a_dense_model_is_one_chain(tmp_path):
    model = model_of(LLAMA, tmp_path)
    chain = [*gemms_of(model.layers[0]), *gemms_of(model.layers[1]), model.head]
    found = successors(gemm_order(model))
    assert list(found) == chain[:-1]
    assert all(found[first] is second.weight for first, second in pairwise(chain))


def test_a_gemm_in_a_plan_breaks_it(tmp_path):
    model = model_of(LLAMA, tmp_path)
    qkv, out, _, down = gemms_of(model.layers[0])
    assert list(successors(gemm_order(model, {qkv.name, out.name, down.name}))) == [qkv]


def test_nothing_is_fetched_across_experts(tmp_path):
    model = model_of(QWEN_MOE, tmp_path)
    found = successors(gemm_order(model)).values()
    assert any(weight is model.layers[1].mixer.out.weight for weight in found)
    assert not any(weight is model.layers[1].mixer.qkv.weight for weight in found)
