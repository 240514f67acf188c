import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl.bench import baseline
from llmctl.bench.benchmark import workload_for
from llmctl.bench.workload import Workload
from llmctl.recipes.bench_options import BenchConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.weights.fp8 import quantize
from tests.bench.helpers import CPU, random_fp8_model, start
from tests.tiny_models import reference_greedy, reference_model, save_tiny_model


def test_an_fp8_export_is_loaded_with_its_scales(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "fp8")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[f"{name}_scale"] = tensors[name].abs().max() / 448
        tensors[name] = quantize(tensors[name], scale.item())
        tensors[name.replace("weight", "input_scale")] = torch.tensor(1.0)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    (folder / "config.json").write_text(json.dumps(config))
    loaded = baseline.load_model(Checkpoint.open(folder), torch.float32, CPU).state_dict()
    for name, original in reference_model(tiny_llama).state_dict().items():
        assert (loaded[name] - original).norm() < 0.04 * original.norm()


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("qwen3", False)])
def test_a_padded_batch_gives_each_prompt_its_own_tokens_past_eos(tmp_path, family, tied):
    folder = save_tiny_model(tmp_path, family, tie_word_embeddings=tied, eos_token_id=list(range(200)))
    prompts = [[5, 6, 7, 8, 9], [0, 3]]
    model = baseline.load_model(Checkpoint.open(folder), torch.float32, CPU)
    found = baseline.generate(model, prompts, 12, Workload(prompts, [12, 12], BenchConfig()))
    assert found == [reference_greedy(reference_model(folder), prompt, 12) for prompt in prompts]


def test_only_wanted_tokens_count_and_a_batch_that_does_not_fit_is_halved(tiny_llama, tmp_path, monkeypatch):
    folder, generate = random_fp8_model(tiny_llama, tmp_path / "random"), baseline.generate
    with closing(start(folder)) as executor:
        workload = workload_for(executor, BenchConfig(isl="uniform:2:9", osl="uniform:1:6", top_k=5))

    def cramped(model, prompts, *rest):
        if len(prompts) > 3:
            raise torch.OutOfMemoryError
        return generate(model, prompts, *rest)

    monkeypatch.setattr(baseline, "generate", cramped)
    monkeypatch.setattr(baseline, "ENOUGH_SECONDS", 1e9)
    result = baseline.measure_transformers(Checkpoint.open(folder), workload, torch.float32, CPU)
    assert (result["batch_size"], result["num_requests"]) == (2, 8)
    assert result["output_tokens"] == sum(workload.output_lengths)
