"""Sampling in graphs changes no token."""

from contextlib import closing

import pytest
import torch

from llmctl import SamplingParams
from tests.guided_cases import PERSON, save_guided_model
from tests.runtime.helpers import NGRAM, drain, random_prompts, start, tokens_of

pytestmark = pytest.mark.gpu
KINDS = [
    {"logit_bias": dict.fromkeys(range(20, 60), 4.0)},
    {"temperature": 1.0, "guided_decoding": {"json": PERSON}, "logit_bias": {70: 5.0}},
    {"temperature": 1.0, "guided_decoding": {"json": {"type": "string", "maxLength": 90}}},
    {"top_k": 5, "min_tokens": 12, "logit_bias": {0: 20.0}},
    {"temperature": 1.0},
]


def tokens_on(device, folder, runtime):
    """Requests end at different times, so steps have several shapes and kinds. Penalties take no graph."""
    keys = {"dtype": "float32", "build": {"max_batch_size": 5, "max_num_tokens": 64}, "runtime": runtime}
    with closing(start(folder, device=device, **keys)) as executor:
        requests = [executor.submit([5, 6], SamplingParams(max_tokens=4, presence_penalty=1.0))]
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
