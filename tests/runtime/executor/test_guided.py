"""Guided decoding, judged by `jsonschema`, `re` and the logits of `transformers`."""

import json
import re
import threading

import jsonschema
import psutil
import pytest
import torch

from llmctl import GuidedDecodingParams, InputError, SamplingParams
from llmctl.runtime.executor import grammar_compiler
from llmctl.runtime.executor.sampler import mask_reference
from llmctl.runtime.kernels.sampling import mask
from llmctl.runtime.scheduler import masks
from llmctl.runtime.text import grammar_trial
from tests.guided_cases import PERSON, SCHEMAS, VOCAB, closing_bias, save_guided_model
from tests.runtime.helpers import NGRAM, drain, generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_model

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_guided_model(tmp_path_factory.mktemp("guided"))


@pytest.fixture(scope="module")
def executor(folder):
    executor = start(folder, dtype="float32", build={"max_beam_width": 2})
    yield executor
    executor.close()


def guided(executor, form, prompt=PROMPT, **options):
    request = executor.submit(prompt, SamplingParams(guided_decoding=form, **options))
    drain(executor)
    return request.outputs


def test_200_sampled_outputs_satisfy_their_schemas(executor):
    options = {"n": 10, "temperature": 1, "max_tokens": 64, "logit_bias": closing_bias(executor.tokenizer)}
    requests = [
        executor.submit(PROMPT, SamplingParams(guided_decoding={"json": schema}, seed=seed, **options))
        for seed, schema in enumerate(SCHEMAS)
    ]
    drain(executor)
    assert sum(len(request.outputs) for request in requests) == 200
    for schema, request in zip(SCHEMAS, requests, strict=True):
        assert {one.finish_reason for one in request.outputs} <= {"stop", "length"}
        texts = [one.text for one in request.outputs if one.finish_reason == "stop"]
        assert texts, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"regex": r"\d{3}/[a-f]+é"}, "[0-9]{3}/[a-f]+é"),
        ({"regex": ""}, ""),
        ({"regex": r"a<\|end\|>b"}, r"a<\|end\|>b"),
        ({"json": {"const": "<|user|>"}}, r'"<\|user\|>"'),
        ({"grammar": 'start: <|user|> "a"'}, "a"),
        ({"choice": ["yes", 'n"o', "\\.\n", "日本", "\x7f"]}, 'yes|n"o|\\\\\\.\n|日本|\x7f'),
        ({"grammar": 'start: "(" item ("," item)? ")"\nitem: /[xy]/'}, r"\([xy](,[xy])?\)"),
        ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-9]'}, r"[0-9]\+[0-9]"),
        ({"json": SCHEMAS[7], "disable_any_whitespace": True}, r"\[(true|false)(,(true|false))+\]"),
        ({"json": SCHEMAS[7], "whitespace_pattern": r"\t"}, r"\[[\ttruefals,]+\]"),
    ],
)
def test_other_forms(executor, form, expected):
    for one in guided(executor, form, n=6, temperature=2, seed=0, max_tokens=200):
        assert one.finish_reason == "stop"
        assert re.fullmatch(expected, one.text)


FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
OTHER = {"properties": {"b": {"type": "null"}}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "has_others"),
    [
        (FLAG, False),
        ({"$defs": {"flag": FLAG}, "anyOf": [{"$ref": "#/$defs/flag"}]}, False),
        (FLAG | {"additionalProperties": {"type": "null"}}, True),
        (FLAG | {"required": ["a", "b"]}, True),
        ({"allOf": [FLAG, OTHER]}, True),
        ({"$defs": {"flag": FLAG}, "$ref": "#/$defs/flag"} | OTHER, True),
    ],
)
def test_an_object_has_only_the_listed_properties_unless_the_schema_asks(executor, schema, has_others):
    (comma,) = executor.tokenizer.encode(",")
    form = {"json": schema, "disable_any_whitespace": True}
    (one,) = guided(executor, form, logit_bias={comma: 100}, max_tokens=14)
    assert re.match(r'\{"a":(true|false)([,}])', one.text)[2] == ("," if has_others else "}")


def test_draws_and_logprobs_are_those_of_the_allowed_tokens_alone(executor, folder):
    (one,) = guided(executor, {"regex": "[a-z]+"}, max_tokens=6, min_tokens=6, top_logprobs=3)
    allowed = [token for token in range(VOCAB) if re.fullmatch("[a-z]+", executor.tokenizer.decode([token]))]
    with torch.no_grad():
        logits = reference_model(folder)(torch.tensor([PROMPT + one.token_ids])).logits[0, 2:-1]
    values, places = logits[:, allowed].log_softmax(1).topk(3)
    assert [list(top) for top in one.top_logprobs] == torch.tensor(allowed)[places].tolist()
    assert one.token_ids == [next(iter(top)) for top in one.top_logprobs]
    assert one.logprobs == pytest.approx(values[:, 0].tolist(), abs=1e-4)


def test_min_tokens_holds_until_the_grammar_is_complete(executor):
    (one,) = guided(executor, {"regex": "[!#]{1,5}"}, min_tokens=20, logit_bias={0: 100})
    assert (len(one.text), one.finish_reason) == (5, "stop")


def test_bans_narrow_a_grammar_or_fail_its_request(executor):
    form = {"choice": ["!", "#"]}
    assert {one.text for one in guided(executor, form, n=8, temperature=5, bad_words="!")} == {"#"}
    with pytest.raises(InputError, match="every token that the grammar allows is forbidden"):
        guided(executor, form, bad_words=["!", "#"])


def mixed_batch(executor, min_tokens=2):
    """The tokens of guided and plain requests that run together."""
    forms = [None, {"json": PERSON}, {"regex": "(!#){5}%(!#)+"}, {"json": SCHEMAS[9]}, {"regex": "(!#){8}"}]
    prompt = executor.tokenizer.encode("!#!#!#!#<|end|>!#!#")
    requests = [
        executor.submit(prompt, SamplingParams(guided_decoding=form, max_tokens=30, seed=1, **options))
        for form in forms
        for options in ({}, {"temperature": 1, "n": 2, "min_tokens": min_tokens, "logit_bias": {9: 1}})
    ]
    drain(executor)
    return [[one.token_ids for one in request.outputs] for request in requests]


@pytest.mark.parametrize(
    "runtime",
    [
        NGRAM,
        {"speculative_config": {"decoding_type": "Lookahead", "max_window_size": 2, "max_ngram_size": 3}},
        {"disable_overlap_scheduler": True, "max_num_tokens": 16, "enable_chunked_prefill": True},
        {
            "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
            "kv_cache_config": {"max_tokens": 192},
        },
    ],
    ids=["ngram", "lookahead", "chunks", "preemption"],
)
def test_no_way_of_scheduling_changes_the_tokens(executor, folder, runtime, monkeypatch):
    other = start(folder, dtype="float32", build={"tokens_per_block": 16}, runtime=runtime)
    assert mixed_batch(other) == mixed_batch(executor)
    expected = mixed_batch(executor, min_tokens=0)
    monkeypatch.setattr(masks, "ROWS_FOR_A_THREAD", 1)
    assert mixed_batch(other, min_tokens=0) == expected
    assert mixed_batch(other) == mixed_batch(executor)
    if "speculative_config" in runtime:
        before = other.stats.steps
        (one,) = guided(other, {"regex": "(!#){20}"}, other.tokenizer.encode("!#" * 4), max_tokens=50)
        assert one.text == "!#" * 20
        assert other.stats.steps - before < 25
    assert bool(other.executor.scheduler.num_preemptions) == ("scheduler_config" in runtime)
    other.close()


CHAIN = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + 'r15000: "a"'


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "nothing is fetched"),
        ({"json": {"$ref": "#"}}, "no text can satisfy it"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "root ::= missing"}, "as GBNF: Rule 'missing' not found"),
        ({"grammar": 'start: a "x"\na[stop="b"]: /a+/'}, "stop="),
        ({"grammar": CHAIN}, "nested too deeply"),
    ],
)
def test_a_bad_grammar_fails_alone(executor, form, message):
    beside = executor.submit(PROMPT, SamplingParams(guided_decoding={"choice": ["fine"]}))
    with pytest.raises(InputError, match=f"the grammar can't be used: .*{message}"):
        guided(executor, form)
    drain(executor)
    assert beside.outputs[0].text == "fine"


def test_a_grammar_that_takes_too_long_is_refused(executor, monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"more than 0\.2 s to compile"):
        guided(executor, {"regex": "a?" * 100_000})


def test_requests_can_be_cancelled_while_their_masks_are_under_way(executor, monkeypatch):
    (expected,) = guided(executor, {"json": PERSON})
    monkeypatch.setattr(masks, "ROWS_FOR_A_THREAD", 1)
    kept, *others = (
        executor.submit(PROMPT, SamplingParams(guided_decoding={"json": PERSON})) for _ in range(3)
    )
    for length, request in enumerate(others, 1):
        while len(request.outputs[0].token_ids) < length:
            executor.step()
        executor.cancel(request)
    drain(executor)
    assert kept.outputs[0].token_ids == expected.token_ids
    assert [each.outputs[0].finish_reason for each in others] == ["cancelled"] * 2


@pytest.mark.parametrize("rows_for_a_thread", [1, 16])
def test_a_grammar_whose_masks_are_too_slow_fails_alone(executor, monkeypatch, rows_for_a_thread):
    monkeypatch.setattr(masks, "ROWS_FOR_A_THREAD", rows_for_a_thread)
    monkeypatch.setattr(masks, "MAX_MASK_SECONDS", 0)
    beside = executor.submit(PROMPT, SamplingParams(ignore_eos=True))
    with pytest.raises(InputError, match="one mask takes more than"):
        guided(executor, {"regex": "a{99}"})
    drain(executor)
    assert beside.outputs[0].finish_reason == "length"


def test_a_grammar_that_outgrows_the_parser_fails_rather_than_stops(executor):
    rules = "".join(f'r{n}: "#" r{n} | "%{n}"\n' for n in range(2500))
    grammar = f"start: /[!&]/ /[!&]/ rest\nrest: {' | '.join(f'r{n}' for n in range(2500))}\n{rules}"
    with pytest.raises(InputError, match="the grammar can't be followed"):
        guided(executor, {"grammar": grammar})


def test_others_run_while_a_grammar_compiles_and_it_can_be_cancelled(executor, monkeypatch):
    go, compile_ = threading.Event(), grammar_compiler.start_matcher
    monkeypatch.setattr(grammar_compiler, "start_matcher", lambda *args: go.wait(60) and compile_(*args))
    waiting, cancelled = (
        executor.submit(PROMPT, SamplingParams(guided_decoding={"choice": ["late"]})) for _ in range(2)
    )
    plain = executor.submit(PROMPT, SamplingParams(ignore_eos=True))
    while not plain.finished:
        executor.step()
    executor.cancel(cancelled)
    assert not waiting.outputs[0].token_ids
    go.set()
    drain(executor)
    assert (waiting.outputs[0].text, cancelled.outputs[0].finish_reason) == ("late", "cancelled")


def test_nothing_is_started_before_the_first_grammar_or_left_after_the_end(folder):
    def helpers():
        return {each.pid for each in psutil.Process().children()}, set(threading.enumerate())

    executor = start(folder, dtype="float32")
    before, prompts = helpers(), random_prompts([4, 9])
    plain = tokens_of(generate(executor, prompts))
    assert helpers() == before
    executor.submit(PROMPT, SamplingParams(guided_decoding={"json_object": True}))
    assert tokens_of(generate(executor, prompts)) == plain
    assert helpers() != before
    executor.close()
    assert helpers() == before


@pytest.mark.parametrize("option", [{"beam_width": 2}, {"ignore_eos": True}])
def test_what_cannot_be_guided_is_refused_by_name(executor, option):
    with pytest.raises(InputError, match=f"{next(iter(option))}.* can't be combined with guided decoding"):
        guided(executor, GuidedDecodingParams(regex="a"), **option)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_kernel_masks_as_the_reference_does(dtype):
    device, generator = "cuda" if torch.cuda.is_available() else "cpu", torch.Generator().manual_seed(0)
    logits = torch.randn((4, 5001), generator=generator).to(device, dtype)
    bits = torch.randint(-(2**31), 2**31, (2, 160), generator=generator).int().to(device)
    rows, got, expected = torch.tensor([3, 1], device=device), logits.clone(), logits.clone()
    mask(got, rows, bits)
    mask_reference(expected, rows, bits)
    assert torch.equal(got, expected)
    assert got[3, 4992:].isfinite().tolist() == [bool(bits[0, 156] >> bit & 1) for bit in range(9)]
    assert torch.equal(got[[0, 2]], logits[[0, 2]])
