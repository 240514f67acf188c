"""`eval --lm-eval`, against the harness's own `hf` model."""

import json
import random
from contextlib import closing
from pathlib import Path

import pytest
from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from typer.testing import CliRunner

from llmctl.bench.harness import HarnessTasks
from llmctl.bench.harness_model import SCORING, EngineLM
from llmctl.cli.app import app
from tests.bench.helpers import start
from tests.hybrid_models import tiny_hybrid

CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{goal}}\nAnswer:",
    "doc_to_target": "label",
    "doc_to_choice": "{{[a, b, c]}}",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
TASKS = {
    "pick-one": CHOICE,
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{goal}}",
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["e", "zz"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        "filter_list": [
            {"name": name, "filter": [{"function": "take_first"}]} for name in ("strict-match", "loose")
        ],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "goal",
        "metric_list": [
            {"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}
        ],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def words(most):
        return " ".join(rng.choices(["cut", "the", "rope", "boil", "an", "egg"], k=rng.randint(1, most)))

    rows = [{"goal": words(30), "a": words(3), "b": words(3), "c": "x", "label": n % 3} for n in range(8)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        source = {
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
            "fewshot_split": "test",
        }
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **task}))
    return folder


def responses(model, tasks, **options):
    for task in tasks.loaded["tasks"].values():
        task.set_fewshot_seed(seed=1)
    samples = evaluate(model, tasks.loaded, bootstrap_iters=0, **options)["samples"]
    return {name: [answer for row in rows for (answer,) in row["resps"]] for name, rows in samples.items()}


@pytest.mark.parametrize("chat", [False, True])
def test_every_kind_of_request_gets_the_answers_of_the_hf_model(tiny_llama, tasks, chat):
    names = "pick-one" if chat else ",".join(TASKS)
    read = HarnessTasks.read(names, tasks, None, 2 if chat else None, chat=chat)
    options = {"apply_chat_template": chat, "fewshot_as_multiturn": chat}
    expected = responses(HFLM(str(tiny_llama), device="cpu", dtype="float32", batch_size=8), read, **options)
    with closing(start(tiny_llama, build={"max_batch_size": 4, "tokens_per_block": 16})) as executor:
        found = responses(model := EngineLM(executor), read, **options)
    (logprobs, greedy), (theirs, their_greedy) = (
        zip(*each["pick-one"], strict=True) for each in (found, expected)
    )
    assert (logprobs, greedy) == (pytest.approx(theirs, abs=1e-3), their_greedy)
    assert model.num_cached > model.num_tokens / 3
    if not chat:
        assert found["write"] == expected["write"]
        assert found["read"] == pytest.approx(expected["read"], rel=1e-5)


@pytest.mark.parametrize("hybrid", [False, True])
def test_scoring_from_a_position_gives_the_end_of_the_whole_scores(tiny_llama, tmp_path, hybrid):
    rng, limits = random.Random(0), {"max_batch_size": 3, "max_num_tokens": 24, "tokens_per_block": 16}
    context = rng.choices(range(256), k=70)
    prompts = [
        context[: rng.randint(1, 70)] + rng.choices(range(256), k=rng.randint(1, 9)) for _ in range(12)
    ]
    starts = [rng.randrange(len(prompt) - 1) for prompt in prompts]
    with closing(start(tiny_hybrid(tmp_path) if hybrid else tiny_llama, build=limits)) as executor:
        wholes = [executor.submit(prompt, SCORING) for prompt in prompts]
        ends = [
            executor.submit(each, SCORING, score_from=at) for each, at in zip(prompts, starts, strict=True)
        ]
        while executor.has_work:
            executor.step()
    for whole, end, at in zip(wholes, ends, starts, strict=True):
        assert end.prompt_logprobs == pytest.approx(whole.prompt_logprobs[at:], abs=1e-3)
        assert (whole.cached_tokens, end.cached_tokens <= at) == (0, True)
    assert any(end.cached_tokens for end in ends)


@pytest.fixture
def cli(tiny_llama, tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def invoke(line, status=0):
        line = line.replace("EVAL", f"eval --model {tiny_llama} --backend torch --include-path {tasks}")
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return invoke


def test_its_scores_work_in_gates_sweeps_comparisons_and_every_report(cli):
    files = " ".join(f"--report old.{kind}" for kind in ("json", "csv", "md", "xml", "html"))
    gates = "--require pick-one.acc>=0 --require write.loose.exact_match>1"
    old = cli(f"EVAL --lm-eval read,pick-one,write --samples 4 {gates} {files} --json", status=3)
    assert ([gate["met"] for gate in old["gates"]], old["samples"]) == ([True, False], 12)
    assert all("read.bits_per_byte" in file.read_text() for file in Path().glob("old.[cmxh]*"))
    for factor, status in ((0.5, 0), (2, 3)):
        changed = {**old["read"], "bits_per_byte": old["read"]["bits_per_byte"] * factor}
        Path("new.json").write_text(json.dumps({**old, "read": changed}))
        cli("compare old.json new.json --max-regression 5", status=status)
    cli("compare old.json new.json --max-regression 5 --metric pick-one.acc")
    swept = cli("EVAL --lm-eval read --sweep runtime.max_seq_len=8,256 --json")
    scores = [run["read"]["bits_per_byte"] for run in swept["runs"]]
    assert swept["read"]["bits_per_byte"] == min(scores) < max(scores)


def test_examples_and_the_chat_format_each_lengthen_the_questions(cli):
    flags = ("", "--num-fewshot 1", "--num-fewshot 2", "--num-fewshot 2 --apply-chat-template")
    counts = [cli(f"EVAL --lm-eval pick-one --samples 2 {each} --json")["tokens"] for each in flags]
    assert counts == sorted(set(counts))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--lm-eval pick-one --require pick-one.ac>1", "did you mean pick-one.acc"),
        ("--lm-eval pick-one --task rouge", "--task does not apply"),
        ("--lm-eval read,", "expected the names of tasks"),
        ("--lm-eval write --max-seq-len 6", "raise --max-seq-len"),
        ("", "--include-path needs --lm-eval"),
    ],
)
def test_wrong_flags_are_refused(cli, flags, said):
    assert said in cli(f"EVAL {flags}", status=2)


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("llmctl.bench.harness.version_of", lambda package: None)
    assert "pip install" in cli("EVAL --lm-eval read", status=2)


@pytest.mark.heavy
def test_a_group_has_the_scores_that_it_aggregates_and_a_wrong_name_gets_a_guess(cli, tasks):
    """Both index the harness's own tasks, which takes many seconds."""
    group = {"group": "both", "task": ["pick-one", "read"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tasks / "both.yaml").write_text(json.dumps(group))
    report = cli("EVAL --lm-eval both --require both.acc>=0 --json")
    assert report["both"]["acc"] == report["pick-one"]["acc"]
    assert "did you mean gsm8k" in cli("EVAL --lm-eval gsm8", status=2)
