"""Tiny models, saved in the many ways that people save them, mean to llmctl what they do to `transformers`.

Each case draws a family, a config and a way of storing it from its seed. Every choice comes up in turn.
"""

import itertools
import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl import load_recipe, quant
from llmctl.bench import baseline
from llmctl.quant.record import CalibrationRecord
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error, probe_setup
from tests.tiny_models import reference_model, save_tiny_model

CPU, STATED = torch.device("cpu"), 32
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOWS = {"sliding_window": 7, "use_sliding_window": True}
FAMILIES = [
    ("llama", {}, {"hidden_activation": "gelu_pytorch_tanh"}),  # A key that only Gemma reads.
    ("llama", {"attention_bias": True, "mlp_bias": True}, {"hidden_act": "gelu_new"}),
    ("mistral", {"sliding_window": 7}, {"attention_bias": True}),
    ("mistral", {"sliding_window": 7}, {"layer_types": [FULL, SLIDING]}),
    ("ministral", {"sliding_window": 7, "layer_types": [SLIDING, FULL]}, {}),
    ("qwen2", WINDOWS, {"layer_types": None, "max_window_layers": 1}),
    ("qwen2", {}, {"layer_types": None, "sliding_window": 7, "max_window_layers": 0}),
    ("qwen3", {**WINDOWS, "attention_bias": True}, {"layer_types": [SLIDING, FULL]}),
    ("gemma3_text", {"sliding_window": 7}, {"layer_types": [FULL, SLIDING], "hidden_act": "silu"}),
    ("gemma3_text", {"sliding_window": 7}, {"layer_types": None, "sliding_window_pattern": 2}),
]
"""The model type, what it is made with, and what is then edited in its config.json."""
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": STATED}
ROPES = [
    {},
    {"rope_theta": 500.0},
    {"rope_scaling": YARN},
    {
        "rope_scaling": {**YARN, "beta_fast": 4, "attention_factor": 1.3},
        "original_max_position_embeddings": 24,
    },
    {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    {"rope_scaling": {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
]
HEADS = {
    "untied": lambda tensors: None,
    "tied": lambda tensors: tensors.pop(HEAD),
    "tied, with a copy": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    "tied, with a head of its own": lambda tensors: None,
    "tied, stored as the head": lambda tensors: tensors.pop(EMBEDDING),
}
LEFTOVERS = [
    {},
    {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(8)},
    {
        "v_head.summary.weight": torch.ones(1, 64),
        "model.layers.1.post_attention_layernorm.bias": torch.zeros(64),
    },
]
WRAPPERS = ["", "_orig_mod.", "module.", "module._orig_mod."]


def write_single(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name, {"format": "pt"})


def write_shards(folder, tensors):
    files = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        write_single(folder, {name: tensors[name] for name in tensors if files[name] == file}, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def stale(tensors):
    return {name: -tensor for name, tensor in tensors.items()}


def over_old_shards(folder, tensors):
    write_shards(folder, stale(tensors))
    write_single(folder, tensors)


def beside_a_stray_shard(folder, tensors):
    write_shards(folder, tensors)
    write_single(folder, stale(tensors), "model-00003-of-00003.safetensors")


def named_in_the_config(folder, tensors):
    write_single(folder, stale(tensors))
    write_single(folder, tensors, "tuned.safetensors")
    edit_config(folder, {"transformers_weights": "tuned.safetensors"})


LAYOUTS = [write_single, write_shards, over_old_shards, beside_a_stray_shard, named_in_the_config]


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def saved_somehow(seed, root):
    """The folder, and the model that `transformers` makes of it."""

    turns = itertools.count()

    def pick(choices):
        laps, place = divmod(seed, len(choices))
        return random.Random(f"{laps} {next(turns)}").sample(choices, len(choices))[place]

    (family, made, edits), head = pick(FAMILIES), pick(list(HEADS))
    shape = {"max_position_embeddings": STATED, "tie_word_embeddings": False, **made}
    folder = save_tiny_model(root / "model", family, seed=seed, **shape)
    edit_config(
        folder, {**edits, "rope_parameters": None, **pick(ROPES), "tie_word_embeddings": head != "untied"}
    )
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    HEADS[head](tensors)
    tensors |= pick(LEFTOVERS)
    # `transformers` takes wrapped names for missing weights, so it is given the same folder without them.
    plain, layout, wrapper = shutil.copytree(folder, root / "plain"), pick(LAYOUTS), pick(WRAPPERS)
    layout(plain, tensors)
    layout(folder, {wrapper + name: tensor for name, tensor in tensors.items()})
    return folder, reference_model(plain)


def errors(checkpoint, model):
    """Of llmctl's logits and of its baseline's, over as many positions as llmctl says that the model has."""
    limits = Limits.resolve(checkpoint.config, Recipe.from_dict({"model": "m"}).build)
    prompt = random.Random(0).choices(range(256), k=limits.max_seq_len)
    setup = probe_setup(checkpoint, CPU, torch.float32, limits)
    with torch.no_grad():
        expected, theirs = (
            each(torch.tensor([prompt])).logits[0]
            for each in (model, baseline.load_model(checkpoint, torch.float32, CPU))
        )
    ours = TorchBackend(setup).forward(prompt_state(setup, [prompt]))
    return logit_error(ours, expected), logit_error(theirs, expected)


@pytest.mark.parametrize("seed", range(40))
def test_running_gives_the_logits_of_transformers(seed, tmp_path):
    folder, model = saved_somehow(seed, tmp_path)
    assert max(errors(Checkpoint.open(folder), model)) < 1e-4


@pytest.mark.parametrize("seed", range(10))
def test_quantizing_keeps_the_model_that_transformers_sees(seed, tmp_path):
    """Only the KV cache is quantized, and the export runs without that, so no rounding hides a fault."""
    folder, model = saved_somehow(seed, tmp_path)
    calibration = {"dataset": "self", "samples": 2, "max_seq_len": 12}
    wanted = {"algo": "none", "kv_cache": "fp8", "calibration": calibration}
    checkpoint = quant.quantize(
        load_recipe(values={"model": folder, "quantization": wanted}), tmp_path / "out"
    )
    assert max(errors(replace(checkpoint, kv_cache="none"), model)) < 1e-4
    assert checkpoint.config.max_positions == Checkpoint.open(folder).config.max_positions
    assert checkpoint.config.tied_embeddings == (model.lm_head.weight is model.model.embed_tokens.weight)
    record = CalibrationRecord.read(checkpoint.folder)
    assert record.perplexity_after == pytest.approx(record.perplexity_before, rel=0.1)
