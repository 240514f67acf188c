import json

import pytest
from typer.testing import CliRunner

from llmctl import load_recipe
from llmctl.cli.app import app

PIPELINE = r"""
# FP8, for two cards
python examples/quantization/quantize.py --model_dir owner/model --dtype float16 --qformat fp8 \
    --kv_cache_dtype fp8 --calib_size 64 --awq_block_size 128 --tp_size 2 --output_dir ./ckpt > log 2>&1
trtllm-build --checkpoint_dir ./ckpt --output_dir "./my engine" --gemm_plugin disable --max_batch_size=512 \
    --max_input_len 1024 --max_seq_len $LENGTH --lora_plugin auto --lora_target_modules attn_q attn_v \
    --max_lora_rank 16 --use_paged_context_fmha enable --visualize_network && ls
"""


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["recipes", "import", *arguments])
    assert result.exit_code == status, result.output
    return result


def imported(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_script_becomes_a_recipe_that_lists_what_it_lost(tmp_path, newline):
    result = run(PIPELINE.replace("\n", newline))
    (tmp_path / "r.yaml").write_text(result.stdout)
    recipe = load_recipe(tmp_path / "r.yaml")
    build, made = recipe.build, recipe.quantization
    assert (recipe.model, recipe.dtype) == ("owner/model", "float16")
    assert (made.algo, made.kv_cache, made.calibration.samples) == ("fp8", "fp8", 64)
    assert (build.max_batch_size, build.tensor_parallel_size, build.enable_lora) == (512, 2, True)
    assert (build.plugin_config.gemm_plugin, recipe.runtime.peft_cache.max_adapter_size) == (False, 16)
    assert "llmctl build --recipe RECIPE.yaml --output './my engine'" in result.stdout
    lost = {line.split(": ")[2] for line in result.stderr.splitlines()}
    flags = "awq_block_size max_input_len max_seq_len lora_target_modules use_paged_context_fmha"
    assert lost == {"ls", "--visualize_network", *(f"--{flag}" for flag in flags.split())}


def test_a_flag_that_is_a_key_of_another_section_is_only_listed():
    assert imported("trtllm-serve a/b --dataset x")["not_carried"] == [
        "--dataset: llmctl has nothing like it"
    ]


def test_a_build_alone_says_that_its_checkpoint_is_no_model():
    found = imported("trtllm-build --checkpoint_dir ./ckpt --max_num_tokens 99")
    assert found["recipe"] == {"model": "./ckpt", "build": {"max_num_tokens": 99}}
    assert "converted checkpoints" in found["not_carried"][0]
    found = imported("trtllm-build --checkpoint_dir ./ckpt", "--model", "a/b")
    assert (found["recipe"], found["not_carried"]) == ({"model": "a/b"}, [])


def test_a_benchmark_brings_its_workload_and_its_options_file(tmp_path):
    (tmp_path / "o.yml").write_text("kv_cache_config: {dtype: fp8}\nenable_attention_dp: true\n")
    found = imported(
        "trtllm-bench -m a/b --model_path /models/b latency --dataset d.jsonl --num_requests 9 --pp 2 "
        f"--backend pytorch --streaming --extra_llm_api_options {tmp_path}/o.yml --report_json r.json"
    )
    assert found["recipe"] == {
        "model": "/models/b",
        "backend": "torch",
        "runtime": {"kv_cache_config": {"dtype": "fp8"}},
        "bench": {"dataset": "d.jsonl", "num_requests": 9, "concurrency": 1},
    }
    assert found["command"] == "llmctl bench --recipe RECIPE.yaml --report r.json"
    assert [line.split()[0] for line in found["not_carried"]] == [
        "--pp",
        f"{tmp_path}/o.yml:2:",
        "--streaming:",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "trtllm-serve serve --trust_remote_code a/b --port 9000 --tp_size 2 --max_seq_len 4096",
        "CUDA_VISIBLE_DEVICES=0,1 vllm serve a/b -tp 2 --max-model-len 4096 --trust-remote-code --port 9000",
    ],
)
def test_a_servers_line_points_to_ours(line):
    assert imported(line) == {
        "recipe": {
            "model": "a/b",
            "trust_remote_code": True,
            "build": {"max_seq_len": 4096, "tensor_parallel_size": 2},
        },
        "command": "llmctl serve --recipe RECIPE.yaml --port 9000",
        "not_carried": [],
    }


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("ls -l", "no command to import"),
        ("trtllm-build --max_batch_size 8", "names no model"),
        ("trtllm-serve 'a/b", "check its quotes"),
        ("trtllm-serve a/b --max_batch_size many", "max_batch_size is 'many'"),
    ],
)
def test_a_line_that_makes_no_recipe_is_refused(line, why):
    assert why in run(line, status=2).stderr


def test_a_servers_adapters_and_keys_point_to_our_flags_and_no_key_is_printed():
    line = "vllm serve a/b --lora-modules sql=/x chat=/y --api-key hush1 hush2"
    adapters, keys = imported(line)["not_carried"]
    assert "serve --lora NAME=DIR" in adapters
    assert "serve --api-key" in keys
    assert "hush" not in run(line).output
