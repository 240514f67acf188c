"""Sampling in graphs changes no token."""

from contextlib import closing

import pytest
import torch

from llmctl import SamplingParams
from tests.guided_cases import PERSON, save_guided_model
from tests.runtime.helpers import NGRAM, drain, random_prompts, start, tokens_of

pytestmark = pytest.mark.gpu
KINDS = [{}, {"temperature": 1.0}, {"guided_decoding": {"json": PERSON}}, {"top_k": 5}, {}]


def tokens_on(device, folder, runtime):
    """Requests end at different times, so that steps have several shapes. Only the first edits its logits."""
    keys = {"dtype": "float32", "build": {"max_batch_size": 5, "max_num_tokens": 64}, "runtime": runtime}
    with closing(start(folder, device=device, **keys)) as executor:
        requests = [executor.submit([5, 6], SamplingParams(max_tokens=4, logit_bias={7: 2.0}))]
        for number, (prompt, kind) in enumerate(zip(random_prompts([3, 90, 7, 1, 20]), KINDS, strict=True)):
            params = SamplingParams(max_tokens=20 + 7 * number, seed=number, **kind)
            requests.append(executor.submit(prompt, params))
        drain(executor)
    return tokens_of(requests)


@pytest.mark.parametrize("runtime", [NGRAM, {}], ids=["ngram", "plain"])
def test_the_tokens_are_those_of_the_cpu(runtime, tmp_path):
    folder = save_guided_model(tmp_path)
    expected = tokens_on(torch.device("cpu"), folder, {})
    assert tokens_on(None, folder, runtime) == expected
