"""Prompts in Python and in files, up to the ids that the model is given."""

import json
import shlex

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from typer.testing import CliRunner

from llmctl import LLM, InputError, SamplingParams
from llmctl.api.handle import FailedOutput
from llmctl.api.prompts import checked_prompts
from llmctl.cli.app import app
from tests.tiny_models import VOCAB, byte_tokenizer, reference_model, save_tiny_model

TURNS = "{% for m in messages %}{{ m | tojson }}<|end|>{% endfor %}{{ '>' if add_generation_prompt }}"
CALL = {"id": "c1", "function": {"name": "f"}}
CHAT = {
    "messages": [
        {"role": "user", "content": ""},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "dry"},
    ],
    "tools": [{"name": "f", "description": "d"}, {"name": "g"}],
}
ONE = SamplingParams(max_tokens=1)
BOS = 259


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|system|> $A", None, [("<|system|>", BOS)]
    )
    tokenizer.add_tokens([f"<extra{n}>" for n in range(20)])
    tokenizer.chat_template = {"default": TURNS, "tool_use": "{{ tools | tojson }}" + TURNS}
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        with LLM(folder, backend="torch", dtype="float32", max_batch_size=4, max_seq_len=512) as llm:
            yield llm


@pytest.fixture
def run(folder, tmp_path):
    def invoke(rows, flags="--json", status=0):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
        command = (
            f"run --model {folder} --backend torch --set dtype=float32 --input {tmp_path}/p.jsonl {flags}"
        )
        result = CliRunner().invoke(app, shlex.split(command))
        assert result.exit_code == status, result.stderr
        return result

    return invoke


def lines(result):
    return [json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines()]


def entries(path, **options):
    with checked_prompts(path, **options) as checked:
        return list(checked.entries)


def test_tools_choose_their_template_in_python_and_in_every_kind_of_file(llm, tokenizer, tmp_path):
    expected = tokenizer.apply_chat_template(
        CHAT["messages"], tools=CHAT["tools"], add_generation_prompt=True, return_dict=False
    )
    assert llm.chat(CHAT["messages"], ONE, tools=CHAT["tools"]).prompt_token_ids == expected
    (tmp_path / "a.jsonl").write_text(json.dumps(CHAT))
    cells = ('"' + json.dumps(value).replace('"', '""') + '"' for value in CHAT.values())
    (tmp_path / "a.csv").write_text("Messages,Tools\n" + ",".join(cells))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([CHAT]), tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.csv", "a.parquet"):
        assert entries(tmp_path / name)[0].prompt == CHAT
    assert llm.generate(CHAT, ONE).prompt_token_ids == expected


def test_the_added_bos_can_be_turned_off(llm, tokenizer):
    for add in (True, False):
        ids = llm.generate("Hi", SamplingParams(max_tokens=1, add_special_tokens=add)).prompt_token_ids
        assert (ids, BOS in ids) == (tokenizer.encode("Hi", add_special_tokens=add), add)


def test_ids_may_be_arrays_or_iterators(llm):
    for ids in (np.array([5, 6], np.int8), torch.tensor([5, 6]), list(torch.tensor([5, 6])), iter([5, 6])):
        assert llm.generate(ids, ONE).prompt_token_ids == [5, 6]
    assert [output.prompt_token_ids for output in llm.generate(np.array([[5], [6]]), ONE)] == [[5], [6]]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a" * 100_000, "more than 4608 tokens"),
        (range(10**12), "more than 4608 tokens"),
        ("a <extra19>", f"'<extra19>', whose id 279 is outside the model's vocabulary of {VOCAB}"),
        ({"prompt": ["a", "b"]}, "integers"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "text only"),
        ({**CHAT, "chat_template_kwargs": {"tools": []}}, "keep one"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(llm, prompt, message):
    with pytest.raises(InputError, match=message):
        llm.generate(prompt)


def test_keys_with_no_effect_get_one_warning(llm, caplog):
    llm.generate([{"prompt": "a", "max_tokens": 5, "tools": []}] * 3, ONE)
    assert caplog.text.count("'max_tokens', 'tools'") == 1


KEYS = ["prompt", "input_ids", "messages", "role", "content", "type", "text", "tools", "chat_template"]
KEYS += [
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "stop",
    "n",
    "lora",
    "instruction",
    "id",
]
SCALARS = st.sampled_from(
    [None, True, 0, -1, 2**70, 1.5, float("inf"), "", "user", "\ud800", "{{", "~no/x", "\0"]
)


def nested(scalars):
    values = st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
        max_leaves=6,
    )
    extras = st.dictionaries(st.sampled_from(KEYS), values, max_size=2)
    return values | st.builds(
        lambda a, b: {"messages": [{"role": "user", "content": "a", **a}], **b}, extras, extras
    )


@settings(max_examples=200)
@given(
    nested(
        SCALARS
        | st.sampled_from([b"a", {1}, object(), np.zeros((1, 1)), np.array(1), len])
        | st.builds(lambda: 10**5000)
    )
)
def test_any_prompt_runs_or_fails_alone(llm, prompt):
    healthy, other = llm.generate(["Hi", prompt], ONE, use_tqdm=False)
    assert len(healthy.outputs[0].token_ids) == 1
    assert other.error if isinstance(other, FailedOutput) else other.outputs[0].token_ids


@settings(max_examples=300)
@given(row=nested(SCALARS))
def test_any_record_is_read_or_refused_with_its_line(tmp_path_factory, row):
    file = tmp_path_factory.mktemp("prompts") / "a.jsonl"
    file.write_text('"fine"\n' + json.dumps(row))
    try:
        places = [entry.where for entry in entries(file)[1:]]
    except InputError as error:
        places = [str(error)]
    assert all(place.startswith(f"{file}:2") for place in places)


def test_a_tables_sampling_fields_are_those_of_json(tmp_path):
    own = {"temperature": 0.5, "top_k": 4, "ignore_eos": True, "stop": ["a", "b"], "stop_token_ids": [1, 2]}
    (tmp_path / "a.csv").write_text(
        f'prompt;{";".join(own)}\nHi;0,5;4.0;TRUE;["a", "b"];1 2\nHo;;;;"\n";\nHa;;;;12'
    )
    assert [entry.sampling for entry in entries(tmp_path / "a.csv")] == [own, {"stop": "\n"}, {"stop": "12"}]


def test_a_records_settings_apply_unless_a_flag_is_given(run, llm):
    own = {"temperature": 1.5, "seed": 3, "n": 2, "max_tokens": 5, "add_special_tokens": False}
    rows = [{"id": 0, "prompt": "Hi", "note": "x", **own}, {"ID": "b", "instruction": "Hi", "output": "y"}]
    result = run(rows, "--json --seed 4")
    expected = llm.generate("Hi", SamplingParams(**own | {"seed": 4})).outputs
    assert [one["token_ids"] for one in lines(result)[0]["outputs"]] == [one.token_ids for one in expected]
    assert [(line["id"], line["prompt"]) for line in lines(result)] == [(0, "Hi"), ("b", "Hi")]
    assert result.stderr.count("no effect") == result.stderr.count("no effect: 'note', 'output'") == 1


def test_wrong_records_are_named_before_the_model_loads(run):
    image = [{"role": "user", "content": [{"type": "image_url"}]}]
    rows = [
        {"prompt": ["a", "b"]},
        {"messages": image},
        {"prompt": "a", "top_p": 2},
        {"prompt": "a", "lora": "~no/x"},
    ]
    causes = [
        "prompt must be text",
        "image_url: llmctl runs text only",
        "top_p must be",
        "'~no/x' is not an adapter",
    ]
    stderr = run(rows, status=2).stderr
    assert all(f"p.jsonl:{number}: {cause}" in stderr for number, cause in enumerate(causes, 1))
    assert "is not an adapter" in run(["a"], "--lora ~no-such-user/x", status=2).stderr


def test_an_echoed_prompt_stays_text(run):
    stdout = run(["\x1b]0;title\x07", {"id": "\x1b[2J", **CHAT}], "--max-tokens 1").stdout
    assert "> \\x1b]0;title\\x07\n" in stdout
    assert "> [\\x1b[2J] dry\n" in stdout


def test_biases_bans_and_top_logprobs_are_flags_and_print_as_strict_json(run, folder, tokenizer):
    with torch.no_grad():
        scores = reference_model(folder)(torch.tensor([tokenizer.encode("Hi")])).logits[0].log_softmax(-1)
    first, second = scores[-1].topk(2).indices.tolist()
    flags = "--json --max-tokens 1 --top-logprobs 2 --prompt-logprobs"
    rows = [
        "Hi",
        {"prompt": "Hi", "logit_bias": {"257": 99}, "skip_special_tokens": False, "id": [1e308 * 10]},
    ]
    plain, biased = lines(run(rows, flags))
    assert plain["outputs"][0]["top_logprobs"] == [
        pytest.approx({str(token): scores[-1, token].item() for token in (first, second)}, abs=1e-4)
    ]
    assert [int(next(iter(top))) for top in plain["prompt_top_logprobs"]] == scores[:-1].argmax(-1).tolist()
    assert biased["outputs"][0]["text"] == "<|user|>"
    a, b = tokenizer.encode("ab", add_special_tokens=False)
    for flags, expected in (
        (f"--bad-token-id {first}", second),
        (f"--logit-bias {a}=99 --logit-bias {b}=50 --bad-word a", b),
    ):
        assert lines(run(["Hi"], f"--json --max-tokens 1 {flags}"))[0]["outputs"][0]["token_ids"] == [
            expected
        ]
    banned = " ".join(f"--logit-bias {token}=-inf" for token in range(1, VOCAB))
    (line,) = lines(run(["Hi"], f"--json --max-tokens 1 --top-logprobs 2 {banned}"))
    assert line["outputs"][0]["top_logprobs"][0]["0"] == 0
