import asyncio
import copy
import dataclasses
import json
import pickle

import pytest
import torch

from llmctl import FailedOutput, InputError, SamplingParams
from tests.tiny_models import VOCAB

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2)


def diffs(result):
    one = result.outputs[0]
    return one.text_diff, one.token_ids_diff, one.logprobs_diff, result.finished


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_stream_has_a_step_for_each_token_and_its_diffs_add_up(llm, in_a_loop):
    async def read():
        return [diffs(step) async for step in llm.generate_async("Hi", PARAMS, streaming=True)]

    steps = (
        asyncio.run(read())
        if in_a_loop
        else list(map(diffs, llm.generate_async("Hi", PARAMS, streaming=True)))
    )
    texts, ids, logprobs, finished = zip(*steps, strict=True)
    whole = llm.generate("Hi", PARAMS).outputs[0]
    assert ("".join(texts), list(ids)) == (whole.text, [[token] for token in whole.token_ids])
    assert [list(each) for (each,) in logprobs] == list(map(list, whole.logprobs))
    assert finished == (False,) * 11 + (True,)


def test_each_way_to_wait_gives_the_whole_output(llm, greedy):
    def start(streaming=False):
        return llm.generate_async("Hi", sampling_params=PARAMS, streaming=streaming)

    async def wait():
        return [await start(), await start(True).aresult(), *[each async for each in start()]]

    left = start(True)
    assert left.outputs[0].text == ""
    for _ in left:
        break
    inside = [step.result(timeout=60) for step in start(True)]
    results = [start().result(), *start(), *inside, left.result(), *asyncio.run(wait())]
    assert [each.outputs[0].token_ids for each in results] == [greedy("Hi", 12)] * 7
    assert {(each.prompt, each.outputs[0].finish_reason) for each in results} == {("Hi", "length")}


def test_several_streamed_samples_keep_their_texts_apart(llm):
    params, texts = SamplingParams(n=3, temperature=1, seed=0, max_tokens=9), [""] * 3
    for step in llm.generate_async("Hi", params, streaming=True):
        texts = [text + one.text_diff for text, one in zip(texts, step.outputs, strict=True)]
    assert texts == [one.text for one in llm.generate("Hi", params).outputs]


def test_a_request_can_be_aborted_and_a_bad_one_raises_at_once(llm):
    result = llm.generate_async("Hi", SamplingParams(n=40, top_k=5, max_tokens=None, ignore_eos=True))
    result.abort()
    assert result.result().outputs[-1].finish_reason == "cancelled"
    with pytest.raises(InputError, match="max_seq_len"):
        llm.generate_async("x" * 200)


def test_a_count_of_logprobs_gives_the_likeliest_tokens_of_transformers(llm, reference):
    params = SamplingParams(max_tokens=4, temperature=2, seed=0, logprobs=3, prompt_logprobs=1)
    (output,) = llm.generate(["Hello"], params)
    one = output.outputs[0]
    ids = output.prompt_token_ids + one.token_ids
    rows = reference(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)
    assert output.prompt_logprobs[0] is output.context_logits is one.generation_logits is None
    assert [list(place) for place in one.prompt_logprobs] == rows[:4].topk(1).indices.tolist()
    *_, streamed = llm.generate_async("Hello", params, streaming=True)
    assert list(map(list, streamed.outputs[0].prompt_logprobs)) == list(map(list, one.prompt_logprobs))
    places = zip(output.prompt_logprobs[1:] + one.logprobs, ids[1:], rows, [1] * 4 + [3] * 4, strict=True)
    for place, token, row, count in places:
        best = row.topk(count).indices.tolist()
        assert list(place) == list(dict.fromkeys([*best, token]))
        assert [place[other].rank for other in best] == list(range(1, count + 1))
        assert [each.logprob for each in place.values()] == pytest.approx(row[list(place)].tolist(), abs=1e-3)
        assert place[token].decoded_token == llm.get_tokenizer().decode([token])
    # They are still the numbers that they were before they held the alternatives.
    assert sum(json.loads(json.dumps(one.logprobs))) == pytest.approx(one.cumulative_logprob)
    alone = llm.generate("Hello", SamplingParams(max_tokens=2, logprobs=0)).outputs[0]
    assert list(map(list, alone.logprobs)) == [[token] for token in alone.token_ids]


def test_one_prompts_output_also_reads_as_a_list_of_one(llm):
    output = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=2))
    assert list(output) == [output[0]] == [output]


def test_sampling_params_can_be_changed_but_not_under_a_running_request(llm):
    params = SamplingParams(max_tokens=9, end_id=-1, pad_id=-1, min_tokens=None, top_k=50, random_seed=1)
    first = llm.generate_async("Hi", params)
    params.max_tokens, params.detokenize = 3, False
    assert llm.generate("Hi", params).outputs[0].token_ids == first.result().outputs[0].token_ids[:3]
    assert first.outputs[0].text
    for name, value in [("max_tokens", 0), ("return_context_logits", True)]:
        with pytest.raises(InputError, match=name):
            setattr(params, name, value)
    with pytest.raises(TypeError, match="max_token"):
        params.max_token = 1
    assert (params.max_tokens, params.seed, params.pad_id, dataclasses.replace(params)) == (3, 1, -1, params)


def test_other_names_for_sampling_fields(llm, caplog):
    beams = SamplingParams(n=2, best_of=3, use_beam_search=True, temperature=0.8, early_stopping=1)
    assert beams == SamplingParams(n=2, beam_width=3)
    assert "temperature (a beam search does not sample)" in caplog.text
    assert SamplingParams(bad="a", max_new_tokens=3) == SamplingParams(bad_words="a", max_tokens=3)
    bias = torch.zeros(VOCAB)
    bias[7] = torch.finfo(torch.float32).max
    assert llm.generate("Hi", SamplingParams(max_tokens=2, embedding_bias=bias)).outputs[0].token_ids == [
        7,
        7,
    ]
    with pytest.raises(InputError, match="random_seed and seed disagree"):
        SamplingParams(seed=0, random_seed=2)


def test_sampling_params_hold_only_their_fields_and_their_copies_can_be_changed():
    params = SamplingParams(top_k=3, random_seed=1)
    assert vars(params) == dataclasses.asdict(params)
    for twin in (SamplingParams(**vars(params)), copy.copy(params), pickle.loads(pickle.dumps(params))):
        twin.n = 2
        assert (twin, params.n) == (SamplingParams(top_k=3, seed=1, n=2), 1)


def test_a_failed_outputs_error_keeps_its_place_among_the_arguments():
    assert FailedOutput(1, [1], [], "Hi", None, 0, "why").error == "why"


def test_prompts_may_be_called_inputs_and_equal_continuations_are_equal(llm, greedy):
    output = llm.generate(inputs=["Hi"], sampling_params=PARAMS)[0]
    assert output.outputs[0].token_ids == greedy("Hi", 12)
    plain = SamplingParams(max_tokens=3)
    assert llm.generate("Hi", plain).outputs == llm.generate("Hi", plain).outputs != output.outputs
    with pytest.raises(InputError, match="give only one"):
        llm.generate("Hi", inputs="Hi")
