import json

import pytest
from typer.testing import CliRunner

from llmctl.cli.app import app
from tests.tiny_models import byte_tokenizer, reference_greedy, reference_model


def cli(line, *more, status=0):
    result = CliRunner().invoke(app, [*line.split(), *map(str, more)])
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("joint", "-_")
def test_limit_flags_shape_the_build_however_they_are_joined(tmp_path, joint):
    (tmp_path / "extra.yaml").write_text("max_batch_size: 4")
    flags = "--max+batch+size 1024 --max+num+tokens=99 --max+seq+len 77 --tp+size 3 --extra+options"
    shown = cli(f"recipes show fp8 --json {flags.replace('+', joint)}", tmp_path / "extra.yaml")
    build, runtime = map(json.loads(shown.stdout).get, ("build", "runtime"))
    keys = ("max_batch_size", "max_num_tokens", "max_seq_len", "tensor_parallel_size")
    assert [build[key] for key in keys] == [1024, 99, 77, 3]
    assert runtime["max_batch_size"] is None


def test_the_revision_flag_reaches_the_recipe():
    assert json.loads(cli("recipes show fp8 --json --revision v1").stdout)["revision"] == "v1"


def test_limit_flags_lower_a_built_engine_and_only_build_raises_them(tiny_llama, tmp_path):
    engine = tmp_path / "engine"
    cli(f"build --model {tiny_llama} --backend torch --max-seq-len 32 --output {engine}")
    run = f"run --engine {engine} --json --ignore-eos --max-tokens 99 abcd --max-seq-len"
    assert len(json.loads(cli(run, 10).stdout)["outputs"][0]["token_ids"]) == 6
    assert "at most 32" in cli(run, 40, status=2).stderr
    cli(f"build --engine {engine} --max-seq-len 40")
    assert len(json.loads(cli(run, 40).stdout)["outputs"][0]["token_ids"]) == 36


def test_a_system_message_starts_the_chats_that_have_none(tiny_llama, tmp_path):
    records = [{"prompt": "Hi"}, {"prompt": "Hi", "system": "Own"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = "--backend torch --json --ignore-eos --max-tokens 4 --system Brief --input"
    lines = cli(f"run --model {tiny_llama} {flags}", tmp_path / "p.jsonl").stdout.splitlines()
    for line, system in zip(lines, ("Brief", "Own"), strict=True):
        prompt = byte_tokenizer().encode(f"<|system|>{system}<|end|><|user|>Hi<|end|><|assistant|>")
        expected = reference_greedy(reference_model(tiny_llama), prompt, 4)
        assert json.loads(line)["outputs"][0]["token_ids"] == expected
