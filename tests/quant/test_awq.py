import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl import InputError, load_recipe, quant
from llmctl.bench.baseline import load_model
from llmctl.builder import build_engine
from llmctl.quant import modelopt_steps
from llmctl.quant.record import CalibrationRecord
from llmctl.quant.smoothing import finish_awq
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.lora.rescaling import rescaling_factors
from tests.engine_cases import PROMPTS, recipe_for, setup_for, tiny_checkpoint, tiny_int4
from tests.format_cases import our_logits
from tests.tiny_models import reference_model

CPU = torch.device("cpu")


def recipe(model, **wanted):
    calibration = {"dataset": "self", "samples": 2, "max_seq_len": 24}
    return load_recipe(
        values={"model": model, "quantization": {"algo": "int4_awq", "calibration": calibration, **wanted}}
    )


@pytest.fixture(scope="module", params=["llama", "gemma3_text"])
def awq(request, tmp_path_factory):
    """The original's folder, the checkpoint, and the logits of ModelOpt's own simulation of it."""
    folder, export, simulated = tmp_path_factory.mktemp("awq"), modelopt_steps.export, []
    # As many KV heads as heads is what would let an export fold a smoothing into v_proj.
    source = tiny_checkpoint(folder / "model", request.param, num_key_value_heads=4)

    def simulate_and_export(model, *args):
        from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

        with torch.no_grad():
            requantize_resmooth_fused_llm_layers(model)  # An export's first step, which changes the rounding.
            simulated.extend(model(torch.tensor([ids], device=model.device)).logits[0] for ids in PROMPTS)
        export(model, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modelopt_steps, "export", simulate_and_export)
        patch.setattr("llmctl.quant.calibration.default_device", lambda: CPU)
        checkpoint = quant.quantize(recipe(source), folder / "out")
    return source, checkpoint, torch.cat(simulated)


def test_the_runtime_gives_the_logits_of_modelopts_simulation(awq):
    _, checkpoint, simulated = awq
    assert (checkpoint.algo, checkpoint.storage.group_size) == ("int4_awq", 32)
    setup = setup_for(checkpoint)
    assert logit_error(TorchBackend(setup).forward(prompt_state(setup, PROMPTS)), simulated) < 1e-4
    record = CalibrationRecord.read(checkpoint.folder)
    assert 0.8 < record.perplexity_after / record.perplexity_before < 1.5


def test_the_recorded_factors_turn_each_projection_into_the_originals(awq, tmp_path):
    """Rounding aside, each projection's input and output are the original model's times its factors."""
    source, checkpoint, _ = awq
    checkpoint = build_engine(
        recipe_for(source, backend="torch"), checkpoint.folder, tmp_path / "engine"
    ).checkpoint
    original, ours = reference_model(source), load_model(checkpoint, torch.float32, CPU)
    seen = [{}, {}]
    for model, values in zip((original, ours), seen, strict=True):
        for name, module in model.named_modules():
            module.register_forward_hook(
                lambda _, inputs, output, name=name, values=values: values.update({name: (*inputs, output)})
            )
    parts = [part for key in checkpoint.config.layers[0].gemms for part in checkpoint.parts(1, key)]
    moved = {part.name: rescaling_factors(checkpoint, part.name) for part in parts}
    assert [[each is not None for each in pair] for pair in moved.values()] == [
        *[[True, False]] * 3, [False, False], [True, False], [True, True], [True, False]
    ]  # fmt: skip
    assert all((each - 1).abs().max() > 0.05 for pair in moved.values() for each in pair if each is not None)
    with torch.no_grad():
        for layer in range(2):  # The rounding is taken out, once it is known to be only that.
            for part in (
                part for key in checkpoint.config.layers[0].gemms for part in checkpoint.parts(layer, key)
            ):
                inputs, outputs = (
                    torch.ones(1) if each is None else each
                    for each in rescaling_factors(checkpoint, part.name)
                )
                exact, rounded = (
                    original.get_submodule(part.name).weight * outputs[:, None] / inputs,
                    ours.get_submodule(part.name).weight,
                )
                assert logit_error(rounded, exact) < 0.2
                rounded.copy_(exact)
        for model in (original, ours):
            model(torch.tensor([PROMPTS[0]]))
    for name, pair in moved.items():
        for before, after, factors in zip(seen[0][name], seen[1][name], pair, strict=True):
            torch.testing.assert_close(
                after, before if factors is None else before * factors, atol=1e-4, rtol=1e-3
            )
    assert rescaling_factors(Checkpoint.open(source), "model.layers.1.mlp.up_proj") == (None, None)


def test_a_16_bit_model_with_an_fp8_cache_stays_16_bit(tmp_path):
    source = tiny_checkpoint(tmp_path / "model", "qwen2")
    reference_model(source, torch.bfloat16).save_pretrained(tmp_path / "half")
    checkpoint = quant.quantize(recipe(tmp_path / "half", kv_cache="fp8"), tmp_path / "out")
    tensors, layer = load_file(checkpoint.folder / "model.safetensors"), "model.layers.0.self_attn"
    for name in ("model.embed_tokens.weight", f"{layer}.o_proj.pre_quant_scale"):
        assert tensors[name].dtype == torch.bfloat16
    assert checkpoint.kv_cache == "fp8"
    assert 0 < tensors[f"{layer}.k_proj.k_scale"] < 0.1
    record = CalibrationRecord.read(checkpoint.folder)
    assert 0.8 < record.perplexity_after / record.perplexity_before < 1.5


def test_folding_down_into_up_keeps_the_logits_of_a_sharded_export(tmp_path):
    folder = tiny_int4(tmp_path / "model")
    expected, tensors = our_logits(folder), load_file(folder / "model.safetensors")
    shards = {name: f"model-{int('down_proj' in name)}.safetensors" for name in tensors}
    for file in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    finish_awq(Checkpoint.open(folder), Checkpoint.open(folder))
    assert "down_proj.pre_quant_scale" not in (folder / "model.safetensors.index.json").read_text()
    assert logit_error(our_logits(folder), expected) < 1e-5


def test_a_group_size_that_does_not_divide_the_model_is_refused(tiny_llama, tmp_path):
    with pytest.raises(InputError, match=r"groups of 64 don't divide this model's widths \(64, 96\); use 32"):
        quant.quantize(recipe(tiny_llama, group_size=64), tmp_path / "out")


def test_a_group_size_is_only_for_int4(tiny_llama):
    with pytest.raises(InputError, match="group_size is only for algo: int4_awq"):
        recipe(tiny_llama, algo="fp8", group_size=64)
