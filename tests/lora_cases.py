"""Adapters that PEFT makes and applies, for the tiny models."""

import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from llmctl.bench.baseline import load_model
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.kernels.lora_args import LoraState
from llmctl.runtime.plugins.lora import Lora
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import LoRARequest
from llmctl.runtime.weights.fp8 import quantize
from llmctl.runtime.weights.tensors import open_tensors
from tests.engine_cases import BUILD
from tests.kernel_cases import random_tensor
from tests.runtime.helpers import drain, random_prompts, start, tokens_of

CPU = torch.device("cpu")
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
KINDS = {
    "all": {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS},
    "patterns": {
        "r": 6,
        "target_modules": PROJECTIONS,
        "rank_pattern": {"v_proj": 20, r"layers\.1\.mlp\.up_proj": 2},
        "alpha_pattern": {"down_proj": 3, "^model.layers.0.self_attn.q_proj": 30},
    },
    "rslora": {"r": 16, "lora_alpha": 5, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    "one-layer": {"r": 3, "target_modules": ["o_proj"], "layers_to_transform": [0]},
}


def dequantized(folder):
    return load_model(Checkpoint.open(folder), torch.float32, CPU)


def save_adapter(model_folder, folder, seed=0, **config):
    torch.manual_seed(seed)
    model = get_peft_model(dequantized(model_folder), LoraConfig(**{"init_lora_weights": False, **config}))
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(folder.name, seed, folder)


def peft_model(model_folder, request):
    """PEFT on the dequantized base. An FP8 base's projections get their inputs rounded, as in the engine."""
    model, tensors = dequantized(model_folder), open_tensors(Checkpoint.open(model_folder), CPU)
    wrapped = PeftModel.from_pretrained(model, request.lora_path) if request else model
    for name, module in model.named_modules():
        if name.endswith("_proj") and f"{name}.input_scale" in tensors:
            scale = tensors.scale(f"{name}.input_scale")
            module.register_forward_pre_hook(lambda _, x, scale=scale: quantize(x[0], scale).float() * scale)
    return wrapped.eval()


def generate_with(executor, prompts, requests, **params):
    params = SamplingParams(**{"ignore_eos": True, **params})
    outputs = [
        executor.submit(prompt, params, request and executor.adapters.get(request))
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    drain(executor)
    return outputs


@torch.no_grad()
def logit_errors(executor, model_folder, requests):
    """For each request of a mixed batch: its rows' relative distances from PEFT, and its adapter's effect."""
    prompts, seen = random_prompts([9, 150, 30, 2, 17][: len(requests)]), {}
    executor.observe_logits = lambda request, at, logits: seen.setdefault(request, []).append(logits.clone())
    outputs = generate_with(executor, prompts, requests, max_tokens=1, prompt_logprobs=True)
    unadapted, found = peft_model(model_folder, None), []
    for prompt, request, output in zip(prompts, requests, outputs, strict=True):
        expected, plain = (
            each(torch.tensor([prompt])).logits[0] for each in (peft_model(model_folder, request), unadapted)
        )
        errors = (torch.cat(seen[output]).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        found.append((errors, (plain - expected).norm() / expected.norm()))
    return found


def assert_same_tokens_as_torch(model_folder, make_backend, tmp_path):
    """A mixed batch, then one with no adapter."""
    requests = [
        None,
        *(save_adapter(model_folder, tmp_path / name, **KINDS[name]) for name in ("all", "patterns")),
    ]
    executors = [
        start(model_folder, make, CPU, dtype="float32", build=BUILD) for make in (make_backend, None)
    ]
    for batch in (requests, [None] * 3):
        runs = [
            generate_with(each, [[5, 9, 200]] * 3, batch, max_tokens=4, logprobs=True) for each in executors
        ]
        got, expected = ([sum(each.outputs[0].logprobs) for each in run] for run in runs)
        assert tokens_of(runs[0]) == tokens_of(runs[1])
        assert got == pytest.approx(expected, abs=1e-3)
        assert len({round(total, 2) for total in got}) == len(set(batch))


def lora_case(count, depth, widths, ranks, dtype, source_dtype, device, total=192):
    """A GEMM's output and the plugin's state, with the adapters' rows scattered over a poisoned pool."""
    offset, length = 32, 32 + len(widths) * depth + sum(widths)
    op = Lora(0, offset, widths[0], [*widths, 0][1], 0.5, 0.25, 2.0)
    rows = 1 + torch.randperm(2 * sum(ranks))[: sum(ranks)]
    pool = torch.full((1 + 2 * sum(ranks), length), torch.nan, dtype=dtype, device=device)
    pool[0], pool[rows] = 0, random_tensor((len(rows), length), dtype, device, depth**-0.5 * 3)
    columns = torch.zeros((total, 2), dtype=torch.int32)
    columns[: len(rows), 0] = rows
    columns[: len(rows), 1] = torch.arange(1, len(ranks) + 1).repeat_interleave(torch.tensor(ranks).long())
    owners = torch.randint(len(ranks) + 1, (count,), dtype=torch.int32).sort().values
    workspace = torch.full((max(count, 4096) * 3 * total,), torch.nan, dtype=dtype, device=device)
    source = random_tensor((count, depth), source_dtype, device)
    state = LoraState(source, pool, owners.to(device), columns.to(device), workspace)
    return op, random_tensor((count, sum(widths)), dtype, device, 0.3), state
