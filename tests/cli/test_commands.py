import dataclasses
import inspect
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import llmctl
from llmctl import SamplingParams
from llmctl.api import pipeline
from llmctl.api.prompts import checked_prompts
from llmctl.cli import run
from llmctl.cli.app import app
from tests.lora_cases import KINDS, peft_model, save_adapter
from tests.tiny_models import byte_tokenizer, reference_greedy, reference_model

HEAVY = {"torch", "transformers", "modelopt", "triton", "onnx", "tensorrt_rtx", "datasets"}


@pytest.fixture
def cli(tiny_llama, tmp_path, monkeypatch):
    """Runs a command in a folder that holds r.yaml, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbackend: torch\ndtype: float32\n")

    def invoke(line, *more, status=0):
        result = CliRunner().invoke(app, [*line.split(), *map(str, more)])
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture(scope="module")
def greedy(tiny_llama):
    model, tokenizer = reference_model(tiny_llama), byte_tokenizer()
    return lambda prompt, count=6: reference_greedy(model, tokenizer.encode(prompt), count)


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def text_of(ids):
    return byte_tokenizer().decode(ids, skip_special_tokens=True)


def in_new_process(line, **options):
    """The finished process, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "llmctl", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return done, {
        row.split("|")[-1].strip() for row in done.stderr.splitlines() if row.startswith("import time")
    }


def test_help_a_bad_recipe_and_a_cache_hit_import_nothing_heavy(cli):
    done, imported = in_new_process("--help")
    assert "quantize" in done.stdout
    assert not imported & {*HEAVY, "pydantic", "numpy"}

    done, imported = in_new_process("run --recipe r.yaml --set dtype=x Hello")
    assert (done.returncode, imported & HEAVY) == (2, set())

    Path("r.yaml").write_text(
        Path("r.yaml").read_text()
        + "quantization: {calibration: {dataset: self, samples: 2, max_seq_len: 8}}"
    )
    folder = cli("build --recipe r.yaml").stdout
    done, imported = in_new_process("build --recipe r.yaml --set runtime.max_batch_size=2")
    assert (done.stdout, imported & HEAVY) == (folder, set())
    assert "Cache hit" in done.stderr


def test_run_prints_the_tokens_of_transformers_as_json_or_text(cli, greedy):
    assert lines(cli("run --recipe r.yaml --max-tokens 6 --json Hello [red]x")) == [
        {
            "prompt": p,
            "outputs": [{"text": text_of(greedy(p)), "token_ids": greedy(p), "finish_reason": "length"}],
        }
        for p in ("Hello", "[red]x")
    ]
    assert cli("run --recipe r.yaml --max-tokens 6 Hello").stdout == text_of(greedy("Hello")) + "\n"
    assert cli("run --recipe r.yaml --max-tokens 6 Hello a").stdout == "".join(
        f"> {prompt}\n{text_of(greedy(prompt))}\n\n" for prompt in ("Hello", "a")
    )
    (line,) = lines(cli("run --recipe r.yaml --max-tokens 6 --json --chat Hi"))
    assert (line["prompt"], line["outputs"][0]["token_ids"]) == (
        "Hi",
        greedy("<|user|>Hi<|end|><|assistant|>"),
    )


def test_each_sampling_parameter_has_a_flag():
    fields = {field.name for field in dataclasses.fields(SamplingParams)}
    only_in_records = {
        "detokenize",
        "best_of",
        "end_id",
        "include_stop_str_in_output",
        "truncate_prompt_tokens",
    }
    fields = fields - {"guided_decoding"} | {"json_schema", "regex"}
    assert fields - set(inspect.signature(run.run).parameters) == only_in_records


def test_penalties_stop_ids_and_the_cache_priority_reach_the_executor(cli, monkeypatch):
    def tokens(flags=""):
        (line,) = lines(cli(f"run -r r.yaml --json --ignore-eos --max-tokens 60 {flags} Hello"))
        return line["outputs"][0]["token_ids"]

    plain = tokens()
    assert len(set(plain)) < 60
    for flag in ("--presence-penalty", "--frequency-penalty"):
        assert len(set(tokens(f"{flag} 10"))) == 60
    assert tokens(f"--stop-token-id {plain[3]}") == plain[: plain.index(plain[3]) + 1]
    given, submit = [], llmctl.LLM.submit
    monkeypatch.setattr(llmctl.LLM, "submit", lambda *a, **k: given.append(a[2]) or submit(*a, **k))
    tokens("--cache-priority 80")
    assert [params.cache_priority for params in given] == [80]


def test_sampling_flags_reach_the_executor(cli, tiny_llama):
    flags = "--max-tokens 30 --temperature 2 --top-k 40 --top-p 0.9 --min-p 0.1 --seed 0 -n 2 --stop e"
    (line,) = lines(
        cli(f"run --recipe r.yaml --json --ignore-eos --logprobs --prompt-logprobs {flags} Hello")
    )
    params = SamplingParams(
        max_tokens=30, temperature=2, top_k=40, top_p=0.9, min_p=0.1, seed=0, n=2, stop="e", ignore_eos=True
    )
    with llmctl.LLM(recipe="r.yaml") as llm:
        expected = llm.generate("Hello", params).outputs
    assert [one["token_ids"] for one in line["outputs"]] == [one.token_ids for one in expected]
    assert (len(line["outputs"][0]["logprobs"]), len(line["prompt_logprobs"])) == (
        len(expected[0].token_ids),
        4,
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Hello\r\n\r\né, b\r\n".encode("utf-16")),
        ("p.jsonl", '\ufeff{"Prompt": "Hello"}\n\n{"prompt": "é, b", "id": 2}'.encode()),
        ("p.csv", 'id,PROMPT\n1,Hello\n2,"é, b"\n'.encode("utf-8-sig")),
    ],
    ids=["text", "jsonl", "csv"],
)
def test_prompt_files_as_people_save_them(cli, name, content):
    Path(name).write_bytes(content)
    results = lines(cli(f"run -r r.yaml --json --input {name}"))
    ids = {"p.txt": [None, None], "p.jsonl": [None, 2], "p.csv": ["1", "2"]}
    assert [line.pop("id", None) for line in results] == ids[name]
    assert results == lines(cli("run -r r.yaml --json Hello", "é, b"))


def test_a_refused_line_keeps_its_place_and_the_others_run(cli, greedy):
    rows = [
        {"input_ids": byte_tokenizer().encode("Hello"), "output_tokens": 3},
        {"input_ids": [999]},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    ]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli("run --recipe r.yaml --json --input p.jsonl", status=2)
    first, refused, last = lines(result)
    assert first["outputs"][0]["token_ids"] == greedy("Hello", 3)
    assert last["outputs"][0]["token_ids"] == greedy("<|user|>Hi<|end|><|assistant|>", 2)
    assert f"p.jsonl:2: {refused['error']}" in result.stderr


def test_all_wrong_lines_are_reported_before_any_work(cli, llmctl_home):
    Path("p.jsonl").write_text(
        '{"prompt": "fine"}\n{"promt": "a"}\n{"input_ids": [1, "x"]}\n{"prompt": "a", "lora": "b"}\n'
    )
    result = cli("run --recipe r.yaml --input p.jsonl", status=2)
    assert [f"p.jsonl:{number}:" in result.stderr for number in range(1, 5)] == [False, True, True, True]
    assert not llmctl_home.exists()


@pytest.mark.parametrize(
    "command",
    [
        "bench --dataset d.jsonl",
        "eval --dataset d.jsonl",
        "run --input d.jsonl",
        "build --set quantization.calibration.dataset=d.jsonl",
    ],
)
def test_every_command_reports_a_data_files_wrong_lines_together_and_early(cli, command):
    Path("d.jsonl").write_text('{"prompt": "fine"}\n{"prompt": 2}\n{"prompt": "fine"}\n{"a": 1}\n{"prompt"\n')
    done, imported = in_new_process(f"{command} --recipe r.yaml")
    assert (done.returncode, imported & HEAVY) == (2, set())
    assert [f"d.jsonl:{line}:" in done.stderr for line in range(1, 5)] == [False, True, False, True]
    assert "not valid JSON" in done.stderr


def test_beams_and_penalties_are_those_of_transformers(cli, tiny_llama):
    model, ids = reference_model(tiny_llama), byte_tokenizer()("Hello", return_tensors="pt")["input_ids"]
    for flags, options in [
        (
            "--set build.max_beam_width=3 --beam-width 3 --length-penalty 2",
            {"num_beams": 3, "length_penalty": 2},
        ),
        ("--repetition-penalty 5 --min-tokens 24", {"repetition_penalty": 5.0, "min_new_tokens": 24}),
    ]:
        (line,) = lines(cli(f"run -r r.yaml --json --max-tokens 24 {flags} Hello"))
        assert (
            line["outputs"][0]["token_ids"]
            == model.generate(ids, max_new_tokens=24, **options)[0, 5:].tolist()
        )


def test_adapters_come_from_the_flag_or_from_a_field(cli, tiny_llama, greedy):
    first, second = (
        save_adapter(tiny_llama, Path("in", name), **KINDS[name]) for name in ("all", "patterns")
    )
    records = [{}, {"lora": "patterns"}, {"lora_request": {"lora_name": "x", "lora_path": "in/patterns"}}]
    Path("in/p.jsonl").write_text("\n".join(json.dumps({"prompt": "Hello", **each}) for each in records))
    ids = byte_tokenizer().encode("Hello")
    one, two = (reference_greedy(peft_model(tiny_llama, each), ids, 6) for each in (first, second))
    for flag, expected in (("", [greedy("Hello"), two, two]), ("--lora in/all", [one, two, two])):
        found = lines(cli(f"run -r r.yaml --json --max-tokens 6 --ignore-eos --input in/p.jsonl {flag}"))
        assert [line["outputs"][0]["token_ids"] for line in found] == expected
    assert cli("run -r r.yaml --max-tokens 6 --lora in/all Hello").stdout == text_of(one) + "\n"
    assert "p.jsonl:2: a workload can't" in cli("bench -r r.yaml --dataset in/p.jsonl", status=2).stderr
    for lora, shared in (("in/all", 3), ("in", 2), ("random:4:8", 0)):
        flags = f"--isl 65 --prefix-len 64 --osl 2 --num-requests 4 --concurrency 1 --lora {lora}"
        report = json.loads(cli(f"bench -r r.yaml --json {flags}").stdout)
        assert round(report["cache_hit_rate"] * 4) == shared


@pytest.mark.parametrize(
    ("method", "remedy"),
    [
        ("backends.torch_backend.TorchBackend.__init__", "quantize the model"),
        ("executor.runner.Runner.headroom", "lower runtime.max_num_tokens"),
        ("executor.runner.Runner.allocate", "lower runtime.kv_cache_config.free_gpu_memory_fraction"),
        ("executor.runner.Runner.forward", "lower runtime.kv_cache_config.free_gpu_memory_fraction"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(method, remedy, cli, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(f"llmctl.runtime.{method}", run_out)
    for command in ("run Hello", "run Hello there", "bench --osl 2"):
        assert remedy in cli(f"{command} -r r.yaml", status=2).stderr


def test_a_long_prompt_file_is_read_in_flat_memory(tmp_path):
    (tmp_path / "p.txt").write_text(("word " * 100 + "\n") * 10_000)
    tracemalloc.start()
    with checked_prompts(tmp_path / "p.txt") as (count, _, prompts):
        assert count == sum(1 for _ in prompts) == 10_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_model_without_a_tokenizer_runs_on_ids(cli, tiny_llama):
    os.mkdir("shape")
    shutil.copy(tiny_llama / "config.json", "shape")
    Path("p.jsonl").write_text('{"input_ids": [1, 2]}')
    command = (
        "run --recipe fp8 --model shape --backend torch --set weights=random --ignore-eos --max-tokens 3"
    )
    assert len([int(word) for word in cli(f"{command} --input p.jsonl").stdout.split()]) == 3
    assert "no tokenizer" in cli(f"{command} Hello", status=2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run Hello", "--recipe"),
        ("run -r r.yaml", "give prompts"),
        ("run -r r.yaml --engine . Hello", "give one"),
        ("run -r r.yaml --lora x Hello", "x is not an adapter"),
        ("run -r r.yaml --beam-width 2 Hello", "--set build.max_beam_width=2"),
        ("run -r r.yaml --top-p 2 Hello", "top_p"),
        ("run -r r.yaml --input absent.txt", "absent.txt"),
        ("run --engine . Hello", "not an engine"),
        ("build -r fp9.yaml", "did you mean 'fp8.yaml'"),
        ("build -r r.yaml --backend onnx", "'tensorrt' or 'torch'"),
        ("build --model ./absent", "does not exist"),
        ("build -r r.yaml --output .", "r.yaml"),
        ("quantize -r r.yaml --output r.yaml", "is a file"),
        ("cache prune nothing", "not in the cache"),
        ("build --no-such-flag", "No such option"),
    ],
)
def test_bad_input_exits_2_with_a_message(cli, line, message):
    result = cli(line, status=2)
    assert (result.stdout, message in result.stderr, "Traceback" in result.stderr) == ("", True, False)
    assert Path("r.yaml").is_file()


@pytest.mark.parametrize(
    ("error", "status"), [(RuntimeError("x"), 1), (llmctl.GateError("x"), 3), (KeyboardInterrupt(), 130)]
)
def test_a_traceback_needs_debug(cli, monkeypatch, error, status):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(pipeline, "build", fail)
    assert "Traceback" not in cli("build -r r.yaml", status=status).stderr
    assert "Traceback" in cli("build -r r.yaml --debug", status=status).stderr
    assert "Traceback" in cli("--debug build -r r.yaml", status=status).stderr


def test_the_steps_one_at_a_time_and_a_rebuild_without_the_model(cli, tiny_llama, llmctl_home):
    own = "--set quantization.calibration.dataset=self --set quantization.calibration.max_seq_len=8"
    (made,) = lines(cli(f"quantize --model {tiny_llama} {own} --output fp8 --json"))
    assert (made["algo"], made["calibration"]["dataset"]) == ("fp8", "self")
    Path("extra.yaml").write_text("enable_chunked_prefill: false")
    cli("build --model fp8 --backend torch --extra-options extra.yaml --output engine")
    expected = cli("run --model fp8 --backend torch --json Hello").stdout
    shutil.rmtree("fp8")
    shutil.rmtree(llmctl_home)
    assert (
        "build.max_batch_size" in cli("run --engine engine --set build.max_batch_size=300 a", status=2).stderr
    )
    cli("build --engine engine --set build.max_batch_size=300")
    recipe = json.loads(Path("engine/manifest.json").read_text())["recipe"]
    assert (recipe["build"]["max_batch_size"], recipe["runtime"]["enable_chunked_prefill"]) == (300, False)
    assert cli("run --engine engine --json Hello").stdout == expected


def test_recipes_are_listed_shown_and_checked(cli):
    assert {"fp8.yaml", "bf16.yaml"} <= {row["name"] for row in lines(cli("recipes list --json"))[0]}
    Path("mine.yaml").write_text(cli("recipes show fp8.yaml --set build.max_batch_size=5").stdout)
    assert lines(cli("recipes show mine.yaml --json"))[0]["build"]["max_batch_size"] == 5
    Path("bad.yaml").write_text("model: a/b\nbackend: onnx")
    result = cli("recipes check bad.yaml mine.yaml", status=2)
    assert (result.stdout, "bad.yaml:2:" in result.stderr) == ("mine.yaml: ok\n", True)


def test_the_cache_is_listed_and_pruned_by_last_use(cli):
    old, used = (Path(cli(f"build -r r.yaml --set build.max_batch_size={n}").stdout.strip()) for n in (1, 2))
    for folder in (old, used):
        os.utime(folder, (0, 0))
    cli("build -r r.yaml --set build.max_batch_size=2 --output mine")
    assert [row["path"] for row in lines(cli("cache list --json"))[0]] == [str(used), str(old)]
    assert cli("cache prune --dry-run --older-than 100000").stdout == ""
    assert cli("cache prune --dry-run --older-than 0").stdout.split() == [str(used), str(old)]
    assert cli("cache prune --dry-run").stdout == cli("cache prune").stdout == f"{old}\n"
    assert (old.exists(), used.exists()) == (False, True)
    cli("cache prune --all")
    assert (list(used.parent.iterdir()), Path("mine/manifest.json").exists()) == ([], True)


def test_version_completion_and_no_color(cli):
    assert cli("--version").stdout == f"llmctl {llmctl.__version__}\n"
    asking = {
        "_LLMCTL_COMPLETE": "complete_bash",
        "COMP_WORDS": "llmctl build --recipe bf",
        "COMP_CWORD": "3",
    }
    assert in_new_process("", env=os.environ | asking)[0].stdout.split() == ["bf16.yaml"]
    terminal = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert "36m" in in_new_process("--help", env=terminal)[0].stdout
    assert "36m" not in in_new_process("--help", env=terminal | {"NO_COLOR": "1"})[0].stdout


def test_the_docs_name_every_flag_of_these_commands():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(app).commands
    for command in (
        commands["quantize"],
        commands["build"],
        commands["run"],
        commands["cache"].commands["prune"],
    ):
        flags = [parameter.opts[0] for parameter in command.params if parameter.opts[0].startswith("-")]
        assert [flag for flag in flags if f"`{flag}" not in page] == []
