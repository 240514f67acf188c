"""No option changes what a tiny model says in float32, and what is meant to matches `transformers`."""

import gc
import logging
import sys

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from llmctl.recipes.runtime_options import RuntimeConfig
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy, reference_model, save_tiny_model

CPU = torch.device("cpu")
BUILD = {"max_batch_size": 6, "max_num_tokens": 128, "tokens_per_block": 16, "max_beam_width": 4}
LOOKAHEAD, NGRAM = {"decoding_type": "Lookahead"}, {"decoding_type": "NGram", "adapt_draft_len": False}
TIGHT = {"max_tokens": 208}
RUNTIMES = {
    "default": {},
    "no reuse": {"kv_cache_config": {"enable_block_reuse": False}},
    "no partial reuse": {"kv_cache_config": {"enable_partial_reuse": False}},
    "take over": {"kv_cache_config": {"copy_on_partial_reuse": False}},
    "offload": {"kv_cache_config": {**TIGHT, "host_cache_size": 2**20}},
    "no chunks": {"enable_chunked_prefill": False},
    "equal chunks": {"max_num_tokens": 24, "scheduler_config": {"context_chunking_policy": "EQUAL_PROGRESS"}},
    "preemption": {
        "kv_cache_config": TIGHT,
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
    },
    "static": {"scheduler_config": {"capacity_scheduler_policy": "STATIC_BATCH"}},
    "no overlap": {"disable_overlap_scheduler": True},
    "lookahead": {"speculative_config": LOOKAHEAD},
    "ngram": {"speculative_config": NGRAM},
}
STEM = random_prompts([70])[0]
PROMPTS = [STEM, [*STEM[:41], 5], [7, 8] * 9, [3], *random_prompts([120, 33], seed=1), [*STEM[:55], 9], STEM]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With 24 tokens it repeats itself, which gives speculation something to find."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=24, eos_token_id=[4, 9])


@pytest.fixture(scope="module")
def prompts():
    return [[token % 24 for token in prompt] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def expected(model, prompts):
    peer, alone = reference_model(model), start(model, device=CPU, build=BUILD, runtime=RUNTIMES["no reuse"])
    greedy = [reference_greedy(peer, prompt, 40) for prompt in prompts]
    return greedy, [
        tokens_of(generate(alone, [p], max_tokens=40, temperature=0.5, seed=3))[0] for p in prompts
    ]


@pytest.mark.parametrize("name", RUNTIMES)
def test_the_tokens_are_the_same_under_every_option(name, model, prompts, expected):
    executor = start(model, device=CPU, build=BUILD, runtime=RUNTIMES[name])
    requests = generate(executor, prompts, max_tokens=40)
    assert tokens_of(requests) == expected[0]
    assert tokens_of(generate(executor, prompts, max_tokens=40, temperature=0.5, seed=3)) == expected[1]
    steps_with_tokens = sum(len(set(request.outputs[0].token_times)) for request in requests)
    assert (steps_with_tokens < 40 * len(prompts)) == (name in ("lookahead", "ngram"))
    assert (executor.executor.scheduler.num_preemptions > 0) == (name == "preemption")


@pytest.mark.parametrize("speculation", [None, LOOKAHEAD, NGRAM])
def test_sampled_continuations_follow_the_models_distribution(speculation, tmp_path):
    """The last three tokens, from a vocabulary of four. The device first drafts after the second."""
    count = 5 if speculation == NGRAM else 3
    folder, prompt = (
        save_tiny_model(tmp_path, vocab_size=4, eos_token_id=None, initializer_range=0.05),
        [0, 1, 2, 3, 0, 2, 1],
    )
    paths = torch.cartesian_prod(*[torch.arange(4)] * count)
    with torch.no_grad():
        logits = reference_model(folder)(
            torch.cat([torch.tensor(prompt).expand(len(paths), -1), paths], dim=1)
        ).logits
    steps = logits[:, -count - 1 : -1].double().softmax(2).gather(2, paths[:, :, None])
    chances = steps.prod(1).view(-1, 64).sum(0).numpy()
    executor = start(
        folder, device=CPU, build={"max_batch_size": 24}, runtime={"speculative_config": speculation}
    )
    (request,) = generate(executor, [prompt], max_tokens=count, temperature=1, seed=0, n=1500)
    counts = np.bincount(
        [np.dot(output.token_ids[-3:], [16, 4, 1]) for output in request.outputs], minlength=64
    )
    assert chisquare(counts, chances * 1500).pvalue > 1e-3
    assert any(len(set(output.token_times)) < count for output in request.outputs) == bool(speculation)


@pytest.mark.parametrize("runtime", ["default", "preemption", "lookahead"])
@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (4, 1.0), (3, 0.0), (3, 2.0)])
def test_beams_match_transformers(width, length_penalty, runtime, model, prompts):
    peer, executor = reference_model(model), start(model, device=CPU, build=BUILD, runtime=RUNTIMES[runtime])
    options = {"beam_width": width, "n": width, "length_penalty": length_penalty}
    for request in generate(executor, prompts[1:4], max_tokens=20, ignore_eos=False, **options):
        ids = torch.tensor([request.prompt_token_ids])
        found = peer.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, num_beams=width,
            num_return_sequences=width, length_penalty=length_penalty, pad_token_id=99,
        )  # fmt: skip
        wanted = [[token for token in row[ids.shape[1] :] if token != 99] for row in found.tolist()]
        assert [output.token_ids for output in request.outputs] == wanted


@pytest.mark.parametrize("runtime", ["default", "ngram"])
def test_repetition_penalty_and_min_tokens_match_transformers(runtime, model, prompts):
    peer, executor = reference_model(model), start(model, device=CPU, build=BUILD, runtime=RUNTIMES[runtime])
    for penalty in (1.0, 1.7):
        options = {"max_tokens": 30, "ignore_eos": False, "repetition_penalty": penalty, "min_tokens": 9}
        for request in generate(executor, prompts[1:4], **options):
            ids = torch.tensor([request.prompt_token_ids])
            found = peer.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, min_new_tokens=9,
                repetition_penalty=penalty
            )  # fmt: skip
            assert request.outputs[0].token_ids == found[0, ids.shape[1] :].tolist()


def test_presence_and_frequency_penalties_count_the_output_only(model, prompts):
    peer, tokens, uses = reference_model(model), list(prompts[2]), torch.zeros(24)
    for _ in range(25):
        with torch.no_grad():
            logits = peer(torch.tensor([tokens])).logits[0, -1]
        tokens.append(int((logits - 0.6 * (uses > 0) - 0.4 * uses).argmax()))
        uses[tokens[-1]] += 1
    options = {"max_tokens": 25, "presence_penalty": 0.6, "frequency_penalty": 0.4}
    assert tokens_of(generate(start(model, device=CPU), prompts[2:3], **options)) == [tokens[-25:]]


@pytest.mark.parametrize("sinks", [None, 3])
@pytest.mark.parametrize("speculation", [None, LOOKAHEAD])
def test_a_window_with_sinks_matches_a_masked_transformers(sinks, speculation, model, prompts):
    peer, tokens = reference_model(model), list(prompts[0])
    for _ in range(30):
        at = torch.arange(len(tokens))
        mask = (at <= at[:, None]) & ((at[:, None] - at < 20) | (at < (sinks or 0)))
        with torch.no_grad():
            tokens.append(
                int(peer(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0, -1].argmax())
            )
    cache = {"max_attention_window": [20], "sink_token_length": sinks}
    runtime = {"max_num_tokens": 32, "kv_cache_config": cache, "speculative_config": speculation}
    executor = start(model, device=CPU, build=BUILD, runtime=runtime)
    for cached in (0, 69):
        (request,) = generate(executor, prompts[:1], max_tokens=30)
        assert (request.outputs[0].token_ids, request.cached_tokens) == (tokens[-30:], cached)


def test_prompt_logprobs_survive_a_preemption(model, prompts):
    tight = start(model, device=CPU, build=BUILD, runtime={**RUNTIMES["preemption"], "max_num_tokens": 8})
    runs = [
        generate(each, prompts, max_tokens=40, prompt_logprobs=True)
        for each in (tight, start(model, device=CPU))
    ]
    assert tight.executor.scheduler.num_preemptions
    for got, wanted in zip(*runs, strict=True):
        assert got.prompt_logprobs == pytest.approx(wanted.prompt_logprobs, abs=1e-4)


class ConstantLogits:
    name, weight_bytes = "constant", 0

    def __init__(self, setup):
        self.logits = torch.zeros(16).index_fill(0, torch.tensor(11), 5.0)

    def forward(self, state):
        return self.logits.expand(len(state["sample_rows"]), -1)


def test_constant_logits_for_20000_requests_in_flat_memory(tmp_path):
    folder = save_tiny_model(tmp_path, vocab_size=16, eos_token_id=None)
    build = {"max_batch_size": 2048, "max_num_tokens": 2048, "tokens_per_block": 64}
    executor = start(
        folder, ConstantLogits, CPU, build=build, runtime={"kv_cache_config": {"max_tokens": 16384}}
    )

    def run(count, seed):
        requests = generate(executor, random_prompts([32] * count, 16, seed), max_tokens=16, detokenize=False)
        assert tokens_of(requests) == [[11] * 16] * count

    run(64, 0)
    objects = []
    for seed in range(1, 21):
        run(1000, seed)
        gc.collect()
        objects.append(sys.getallocatedblocks())
    assert objects[-1] - objects[1] < 2000  # One object kept for each request would be 18,000.


@pytest.mark.parametrize(
    ("runtime", "warning"),
    [
        (
            {"kv_cache_config": {"cross_kv_cache_fraction": 0.5}},
            "cross_kv_cache_fraction has no effect: it is for encoder",
        ),
        ({"kv_cache_config": {"sink_token_length": 4}}, "needs max_attention_window"),
        ({"kv_cache_config": {"host_cache_size": 9999, "onboard_blocks": False}}, "onboard_blocks is off"),
        ({"cuda_graph_max_batch_size": 4}, "there is no GPU"),
    ],
)
def test_a_key_without_effect_gets_a_warning(runtime, warning, model, caplog):
    with caplog.at_level(logging.WARNING, "llmctl"):
        start(model, device=CPU, runtime=runtime)
    assert warning in caplog.text


def test_options_are_closed_and_round_trip():
    options = RuntimeConfig.from_dict({"speculative_config": {**LOOKAHEAD, "verification_set_size": 2}})
    assert options.speculative_config.max_verification_set_size == 2
    assert RuntimeConfig.from_dict(options.to_dict()) == options
    with pytest.raises(ValueError, match="max_token"):
        options.kv_cache_config.max_token = 5
    with pytest.raises(ValueError, match="max_draft_len belongs to decoding_type NGram"):
        options.speculative_config.max_draft_len = 7
