"""Masks on a GPU."""

import json

import pytest
import torch

from llmctl import SamplingParams
from llmctl.runtime.executor.sampler import mask, mask_reference
from tests.guided_cases import PERSON, save_guided_model
from tests.runtime.helpers import NGRAM, drain, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("vocab", "dtype"), [(128_256, torch.bfloat16), (49_155, torch.float16)])
def test_the_mask_is_that_of_the_reference(vocab, dtype):
    logits = torch.randn((70, vocab), device="cuda").to(dtype)
    masks = torch.randint(-(2**31), 2**31, (64, vocab // 32 + 1), device="cuda").int()
    rows, expected = torch.randperm(70, device="cuda")[:64], logits.clone()
    rows[::7] = -1
    mask(logits, rows, masks)
    mask_reference(expected, rows, masks)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("rows_for_a_thread", [1, 16])
def test_guided_tokens_are_those_of_the_cpu(tmp_path, monkeypatch, rows_for_a_thread):
    pytest.importorskip("llguidance")
    monkeypatch.setattr("llmctl.runtime.scheduler.masks.ROWS_FOR_A_THREAD", rows_for_a_thread)
    folder, found = save_guided_model(tmp_path), []
    drafts = NGRAM
    for device, runtime in ((torch.device("cpu"), {}), (None, {}), (None, drafts)):
        keys = {"dtype": "float32", "build": {"max_batch_size": 4, "max_num_tokens": 64}, "runtime": runtime}
        executor = start(folder, device=device, **keys)
        requests = [
            executor.submit([5, 6, 7], SamplingParams(guided_decoding=form, max_tokens=200 if form else 9))
            for form in ({"json": PERSON, "disable_any_whitespace": True}, None, {"regex": "(!#){9}[a-z]"})
        ]
        drain(executor)
        executor.close()
        assert list(json.loads(requests[0].outputs[0].text)) == ["name", "age"]
        found.append([request.outputs[0].token_ids for request in requests])
    assert found[0] == found[1] == found[2]
