"""A request fails alone, whatever is wrong with it and whenever that shows."""

import dataclasses
import math
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl import LLM, FailedOutput, InputError, SamplingParams
from tests.tiny_models import VOCAB, reference_greedy, reference_model, save_tiny_model

OPTIONS = {"backend": "torch", "max_batch_size": 6, "max_beam_width": 2, "max_seq_len": 48}
HEALTHY, PROMPT = SamplingParams(max_tokens=6, ignore_eos=True), [1, 2, 3]
ODD = [
    *(
        None,
        True,
        False,
        -1,
        0,
        1,
        2,
        0.5,
        2.0,
        1e-320,
        1e308,
        math.inf,
        -math.inf,
        math.nan,
        2**63,
        10**40,
        10**5000,
    ),
    *(
        np.int8(120),
        np.int64(1),
        np.uint8(2),
        np.uint64(2**63),
        np.float16(0.5),
        np.bool_(True),
        np.str_("a"),
    ),
    *(
        torch.tensor(2),
        torch.tensor([1, 2]),
        np.array([[1, 2]]),
        Fraction(1, 2),
        Decimal(1),
        1j,
        object(),
        b"a",
    ),
    *(
        "",
        "a",
        "2",
        "\ud800",
        [],
        [[]],
        ["a"],
        [1, [2, 3]],
        [-1],
        [2**70],
        [None],
        {"a"},
        range(VOCAB),
        (1.5,),
    ),
    *({}, {1: 2}, {"1": -math.inf}, {1: math.nan}, {VOCAB: 1}, {-1: 1}, {None: 1}, {(1,): 1}, {1: "a"}),
]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, dtype="float32", **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return reference_greedy(reference_model(tiny_llama), PROMPT, 6)


def test_no_value_of_any_field_harms_a_healthy_request(llm, expected):
    rng, accepted = random.Random(0), []
    for field in dataclasses.fields(SamplingParams):
        for value in ODD:
            try:
                beside = rng.choice([{}, {"temperature": 1}, {"beam_width": 2}])
                accepted.append(SamplingParams(**{"max_tokens": 3, **beside, field.name: value}))
            except InputError as error:
                assert field.name.removeprefix("prompt_") in str(error) or "beam_width" in str(error)  # noqa: PT017
    accepted = [params for params in accepted if params.num_sampled < 9]
    outputs = llm.generate(
        [PROMPT] * 2 * len(accepted), [each for odd in accepted for each in (odd, HEALTHY)]
    )
    assert {tuple(output.outputs[0].token_ids) for output in outputs[1::2]} == {tuple(expected)}
    assert 0 < sum(isinstance(output, FailedOutput) for output in outputs) < len(accepted) / 4


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ({"logprobs": None}, {}),
        ({"length_penalty": np.int64(1), "beam_width": 2}, {"beam_width": 2}),
        ({"max_tokens": np.int8(120)}, {"max_tokens": 120}),
        ({"logprobs": 3}, {"logprobs": 3, "top_logprobs": 3}),
    ],
)
def test_other_libraries_values_mean_what_pythons_do(llm, odd, plain):
    one, other = (llm.generate([5] * 20, SamplingParams(**options)).outputs[0] for options in (odd, plain))
    assert (one.token_ids, one.logprobs is None) == (other.token_ids, other.logprobs is None)
    assert SamplingParams(**odd) == SamplingParams(**plain)


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 2, "stop_token_ids": range(VOCAB), "temperature": 1, "top_p": 0.5},
        {"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)},
        {"logit_bias": {7: 100}, "bad_token_ids": [[7, token] for token in range(VOCAB)], "n": 2},
    ],
)
def test_a_request_whose_every_token_is_forbidden_fails_alone(llm, expected, options):
    bad, good = llm.generate([PROMPT] * 2, [SamplingParams(**options), HEALTHY])
    assert "every token is forbidden" in bad.error
    assert good.outputs[0].token_ids == expected


@pytest.mark.parametrize("device", ["default", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logits_that_overflow_float16_fail_their_request_with_the_remedy(tmp_path, device):
    """One token's embedding makes the first MLP's output overflow, and no other's does."""
    file = save_tiny_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][9, 0] = 50
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"][0, 0] = 200
    save_file(tensors, file, {"format": "pt"})
    shared, never_nine = [1, 2, 3] * 6, {"logit_bias": {9: -100}, "max_tokens": 4}
    kinds = [
        {},
        {"temperature": 1, "top_p": 0.9},
        {"logprobs": True},
        {"prompt_logprobs": True},
        {"beam_width": 2},
    ]
    with LLM(tmp_path, dtype="float16", tokens_per_block=16, **OPTIONS) as llm:
        for options in (*kinds, {"repetition_penalty": 2}):
            with pytest.raises(InputError, match="overflow float16; set dtype: bfloat16"):
                llm.generate([*shared, 9, 4], SamplingParams(**options))
        bad, good = llm.generate([[9, 4], shared], SamplingParams(**never_nine))
    assert isinstance(bad, FailedOutput)
    assert (good.outputs[0].finish_reason, good.cached_tokens) == ("length", 0)
    with LLM(tmp_path, dtype="bfloat16", **OPTIONS) as llm:
        assert llm.generate([9, 4], HEALTHY).outputs[0].finish_reason == "length"
