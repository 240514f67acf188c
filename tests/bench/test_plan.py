"""`llmctl plan`, against what a start allocates and against sums done by hand."""

import json
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import llmctl
from llmctl.api import pipeline
from llmctl.bench.cards import CARDS, find_card
from llmctl.cli.app import app
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.models.weights import WeightReader
from tests.expert_models import tiny_experts, tiny_fp8, tiny_mxfp4
from tests.format_cases import tiny_awq, tiny_compressed
from tests.hybrid_models import tiny_hybrid, tiny_hybrid_in_blocks
from tests.mtp_models import tiny_with_mtp
from tests.tiny_models import save_tiny_model

LLAMA_8B = "llama-3.1-8b-fp8-random.yaml"
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": save_tiny_model,
    "gemma3": partial(save_tiny_model, model_type="gemma3_text", **WINDOWS),
    "granitemoe": partial(tiny_experts, name="granitemoe"),
    "gemma4-moe": partial(tiny_experts, name="gemma4-moe"),
    "hybrid": partial(tiny_hybrid, moe=True),
    "hybrid-blocks": tiny_hybrid_in_blocks,
    "experts-blocks": tiny_fp8,
    "mxfp4": tiny_mxfp4,
    "awq": tiny_awq,
    "compressed": tiny_compressed,
}
SMALL = ["build.max_batch_size=3", "build.max_seq_len=400", "build.tokens_per_block=16"]


def packed_bytes(checkpoint):
    """What the readers make of a checkpoint, which is what a GPU holds."""
    held = set()

    def note(linear):
        held.update(linear.tensors)
        return linear

    reader = WeightReader(checkpoint, torch.bfloat16, torch.device("cpu"), note)
    model = reader.model()
    list(model.layers)
    return sum(tensor.nbytes for tensor in {model.embedding, *held, *reader.plugin_weights().values()})


@pytest.mark.parametrize("name", MODELS)
def test_weights_and_cache_are_what_a_start_allocates(name, tmp_path):
    folder = MODELS[name](tmp_path / name)
    checkpoint, recipe = (
        Checkpoint.open(folder),
        llmctl.load_recipe(values={"model": folder}, overrides=SMALL),
    )
    with closing(start_executor(checkpoint, recipe, device=torch.device("cpu"))) as executor:
        allocated = executor.memory_plan
    on_cpu, on_gpu = (llmctl.plan(folder, gpu=gpu, overrides=SMALL) for gpu in ("cpu", "h100"))
    assert (on_cpu["cache_bytes"], on_cpu["batch_size"]) == (allocated.cache_bytes, 3)
    # So narrow a model's biases and scales, which `plan` leaves out, are some percent of it.
    assert on_cpu["weights_bytes"] == pytest.approx(allocated.weight_bytes, rel=0.05)
    assert on_gpu["weights_bytes"] == pytest.approx(packed_bytes(checkpoint), rel=0.05)


@pytest.mark.parametrize(
    "quantization",
    ["{algo: fp8, exclude_modules: [model.layers.1]}", "{algo: int4_awq}", "{algo: none, kv_cache: fp8}"],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_checkpoint_is_sized_before_it_is_made(tiny_llama, tmp_path, quantization, ranks):
    config = json.loads((tiny_llama / "config.json").read_text())
    wide = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "vocab_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | wide))
    keys = [f"quantization={quantization}", f"build.tensor_parallel_size={ranks}"]
    random = llmctl.load_recipe(values={"model": tmp_path, "weights": "random"}, overrides=keys)
    made = pipeline.checkpoint_for(random).split(ranks)[0]
    planned = llmctl.plan(tmp_path, gpu="h100", overrides=keys)
    assert planned["weights_bytes"] == pytest.approx(packed_bytes(made), rel=0.01)
    assert planned["cache_bytes_per_token"] == {"full": 512 // ranks * (1 if "kv" in quantization else 2)}


def test_the_8b_has_the_sizes_and_the_ceiling_that_an_h100_showed():
    planned = llmctl.plan(recipe=LLAMA_8B, gpu="h100", isl=1000, osl=1000)
    assert planned["weights_bytes"] == 32 * 218_103_808 + 4 * 128_256 * 4096
    assert planned["cache_bytes_per_token"] == {"full": 32 * 2 * 1024}
    assert planned["cache_bytes"] / 2**30 == pytest.approx(64.7, rel=0.01)
    assert 512 <= planned["batch_size"] <= planned["max_sequences"] <= 530
    assert planned["ceiling"]["output_tokens_per_s"] == pytest.approx(18_100, rel=0.02)


def test_only_attention_layers_count_for_a_token_and_each_window_by_itself():
    hybrid = llmctl.plan(recipe="qwen3.6-35b-a3b-fp8-random.yaml", gpu="h200")
    assert list(hybrid["cache_bytes_per_token"]) == ["full"]
    assert hybrid["cache_bytes_per_token"]["full"] in (10 * 1024, 20 * 1024)
    assert hybrid["state_bytes_per_sequence"] == 30 * (32 * 128 * 128 * 4 + 4 * 8192 * 2)
    keys = ["runtime.kv_cache_config.max_attention_window=[128, 128, 128, 8192]"]
    windowed = llmctl.plan(recipe=LLAMA_8B, gpu="h100", overrides=keys)
    assert windowed["cache_bytes_per_token"] == {"128": 24 * 2048, "full": 8 * 2048}


def test_a_long_context_does_not_let_the_layers_with_a_window_cap_the_batch():
    planned = llmctl.plan(recipe="gpt-oss-20b-random.yaml", gpu="h100", isl=1000, osl=1000)
    a_sequence = (2048 + 6 * 64) * 12 * 1024  # Six blocks for each window.
    assert planned["max_sequences"] == pytest.approx(planned["cache_bytes"] / a_sequence, rel=0.05)


def test_what_does_not_fit_says_why_and_more_ranks_mend_it():
    unquantized = partial(llmctl.plan, recipe=LLAMA_8B, gpu="t4")
    alone = unquantized(overrides=["quantization=null"])
    assert (alone["fits"], alone["max_sequences"], alone["ceiling"]) == (False, 0, None)
    assert "15.0 GiB of weights" in alone["problem"]
    assert unquantized(overrides=["quantization=null", "build.tensor_parallel_size=2"])["fits"]
    assert "compute capability" in llmctl.plan(recipe=LLAMA_8B, gpu="a100")["problem"]
    small = llmctl.plan(recipe=LLAMA_8B, gpu="h100", overrides=["runtime.kv_cache_config.max_tokens=100"])
    assert "bound by max_tokens" in small["problem"]


@pytest.mark.parametrize(
    ("spelled", "key"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("RTX 4090", "rtx4090")],
)
def test_cards_are_found_as_the_driver_spells_them(spelled, key):
    assert find_card(spelled) is CARDS[key]


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--gpu l40s", 0, "from the data sheet, not measured"),
        ("--gpu h200 --tp 2", 0, "Memory of each rank"),
        ("--gpu a10", 0, "NO: FP8 needs"),
        ("--gpu h900", 2, "expected one of t4"),
        ("--isl 8000 --osl 8000", 2, "max_seq_len is 8,192"),
        ("--tp 3", 2, "does not divide"),
    ],
)
def test_the_command(flags, status, said):
    result = CliRunner().invoke(app, ["plan", "--recipe", LLAMA_8B, *flags.split()])
    assert (result.exit_code, said in result.output) == (status, True), result.output


def test_it_imports_no_torch():
    code = f"import sys, llmctl; llmctl.plan(recipe={LLAMA_8B!r}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("kind", ["MTP", "DraftTarget"])
def test_a_drafter_is_counted_as_a_start_counts_it(kind, tiny_llama, tmp_path):
    tiny_with_mtp(tmp_path, moe=True)
    keys = [*SMALL, "dtype=float32", f"runtime.speculative_config.decoding_type={kind}"]
    keys += [f"runtime.speculative_config.speculative_model_dir={tiny_llama}"] * (kind == "DraftTarget")
    plain, planned = (llmctl.plan(tmp_path, gpu="h100", overrides=each) for each in (keys[:4], keys))
    recipe = llmctl.load_recipe(values={"model": tmp_path}, overrides=keys)
    started = start_executor(Checkpoint.open(tmp_path), recipe, device=torch.device("cpu")).memory_plan
    assert plain["cache_bytes"] < planned["cache_bytes"] == started.cache_bytes
    assert (
        plain["weights_bytes"] * 1.1
        < planned["weights_bytes"]
        == pytest.approx(started.weight_bytes, rel=0.02)
    )
