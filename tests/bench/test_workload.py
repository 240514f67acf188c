import json
import statistics
from itertools import pairwise

import pytest
from pydantic import ValidationError

from llmctl.bench.workload import Target, make_workload
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.text.tokenizer import Tokenizer
from tests.tiny_models import VOCAB, byte_tokenizer

TOKENIZER = Tokenizer(byte_tokenizer().backend_tokenizer, None, {})


def make(tokenizer=None, on_gpu=False, **config):
    return make_workload(BenchConfig(**config), Target(VOCAB, Limits(16, 256, 300, 16), tokenizer, on_gpu))


def saved(tmp_path, *records, name="requests.jsonl"):
    (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    return str(tmp_path / name)


def test_fixed_lengths_with_no_prefix_in_common():
    workload = make(isl=20, osl=7, num_requests=VOCAB)
    assert {len(prompt) for prompt in workload.prompts} == {20}
    assert set(workload.output_lengths) == {7}
    assert sorted(prompt[0] for prompt in workload.prompts) == list(range(VOCAB))
    assert workload.arrivals is None


def test_the_seed_fixes_everything_and_the_load_leaves_the_requests_alone():
    keys = {"isl": "uniform:5:50", "osl": "normal:20:5", "request_rate": 3.0}
    assert make(**keys) == make(**keys)
    digests = [
        make(**{**keys, **more}).describe()["digest"] for more in ({}, {"request_rate": 9}, {"seed": 1})
    ]
    assert digests[0] == digests[1] != digests[2]


def test_length_distributions_and_poisson_arrivals():
    workload = make(isl="Uniform:3:6", osl="normal:100:10", num_requests=4000, request_rate=50)
    assert {len(prompt) for prompt in workload.prompts} == {3, 4, 5, 6}
    assert statistics.mean(workload.output_lengths) == pytest.approx(100, abs=0.5)
    assert statistics.stdev(workload.output_lengths) == pytest.approx(10, rel=0.05)
    gaps = [later - earlier for earlier, later in pairwise(workload.arrivals)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.02, 0.02], rel=0.06)


def test_shared_prefixes_are_part_of_the_input():
    prompts = make(isl=30, prefix_len=20, num_prefixes=3, num_requests=9).prompts
    assert [len({tuple(prompt[:size]) for prompt in prompts}) for size in (20, 21)] == [3, 9]
    assert {len(prompt) for prompt in prompts} == {30}


def test_the_default_count_suits_the_device():
    assert [len(make()), len(make(on_gpu=True)), len(make(on_gpu=True, concurrency=1))] == [8, 32, 8]


def test_sampled_requests_have_seeds_of_their_own():
    params = make(top_p=0.5, top_k=4, temperature=0.7).sampling_params()
    assert {(each.top_p, each.top_k, each.temperature) for each in params} == {(0.5, 4, 0.7)}
    assert len({each.seed for each in params}) == len(params)


@pytest.mark.parametrize("length", [0, -1, 1.5, True, "", "ten", "uniform:9:3", "uniform:0:3", "normal:5"])
def test_wrong_lengths_are_refused(length):
    with pytest.raises(ValidationError):
        BenchConfig(isl=length)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"isl": 200, "osl": 101}, "build.max_seq_len=301"),
        ({"isl": 8, "prefix_len": 8}, "raise isl"),
        ({"num_prefixes": 2}, "without prefix_len"),
        ({"dataset": "a.jsonl", "prefix_len": 2}, "can't be used with a data set"),
    ],
)
def test_impossible_workloads_are_refused(config, message):
    with pytest.raises(InputError, match=message):
        make(**config)


@pytest.mark.parametrize("name", ["requests.jsonl", "synthetic_128_128.txt"])
def test_trtllm_bench_files_as_they_are(tmp_path, name):
    file = saved(
        tmp_path,
        {"task_id": 0, "input_ids": [5, 6], "output_tokens": 3},
        {"task_id": 1, "logits": [7], "output_tokens": 4},
        {"task_id": 2, "prompt": "hi", "input_ids": None, "output_tokens": 5},
        name=name,
    )
    workload = make(TOKENIZER, dataset=file)
    assert (workload.prompts, workload.output_lengths) == ([[5, 6], [7], TOKENIZER.encode("hi")], [3, 4, 5])
    workload = make(TOKENIZER, dataset=file, isl=1, osl=9, num_requests=2)
    assert (workload.prompts, workload.output_lengths) == ([[5], [7]], [9, 9])


def test_sharegpt_gives_the_first_question_and_its_answer_s_length(tmp_path, caplog):
    def chat(*turns):
        return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}

    chats = [
        chat(("human", "Why?"), ("gpt", "Because."), ("human", "Oh")),
        chat(),
        chat(("system", "Be brief"), ("human", "How?"), ("gpt", "So")),
        chat(("human", "long" * 100), ("gpt", "ok")),
    ]
    workload = make(TOKENIZER, dataset=saved(tmp_path, chats, name="sharegpt.json"))
    assert list(map(TOKENIZER.decode, workload.prompts)) == ["Why?", "How?"]
    assert workload.output_lengths == [8, 2]
    assert "Left out 2 records" in caplog.text


@pytest.mark.parametrize(
    ("record", "config", "message"),
    [
        ({"input_ids": [VOCAB]}, {}, r"jsonl:2: the id 272 is outside"),
        ({"input_ids": [1], "output_tokens": 300}, {}, r"jsonl:2: .*max_seq_len is 300"),
        ({"input_ids": [1], "output_tokens": 0}, {}, r"jsonl:2: output_tokens must be a positive"),
        ({"input_ids": [1], "output_tokens": None}, {}, r"jsonl:2: output_tokens is empty"),
        ({"prompt": "hello"}, {}, r"jsonl:2: this model has no tokenizer"),
        ({"input_ids": [1]}, {"num_requests": 3}, "holds only 2 requests"),
    ],
)
def test_wrong_requests_are_named_by_line(tmp_path, record, config, message):
    with pytest.raises(InputError, match=message):
        make(dataset=saved(tmp_path, {"input_ids": [1]}, record), **config)


def test_an_alpaca_record_asks_its_instruction_and_a_folder_gives_its_test_split(tmp_path):
    rows = [{"instruction": "Sort.", "input": given, "output": "1 2"} for given in ("2 1", "")]
    (tmp_path / "test.json").write_text(json.dumps(rows))
    (tmp_path / "dev.json").write_text('["not this"]')
    workload = make(TOKENIZER, dataset=str(tmp_path))
    assert list(map(TOKENIZER.decode, workload.prompts)) == ["Sort.\n\n2 1", "Sort."]
    assert workload.output_lengths == [3, 3]


def test_a_text_with_a_token_that_the_model_lacks_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("fine\na <|user|>")
    with pytest.raises(InputError, match=r"a\.txt:2: the text holds '<\|user\|>'"):
        make_workload(
            BenchConfig(dataset=str(tmp_path / "a.txt")),
            Target(257, Limits(16, 256, 300, 16), TOKENIZER, False),
        )
