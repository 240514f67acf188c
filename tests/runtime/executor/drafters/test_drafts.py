"""Drafts that the device makes and accepts, against `transformers`. With a GPU, these run on it too."""

from contextlib import closing

import pytest
import torch
from tokenizers import Tokenizer

from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.kernels import drafts as kernels
from tests.hybrid_models import tiny_hybrid
from tests.mtp_models import tiny_with_mtp
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy, reference_model, save_tiny_model

VOCAB = {"vocab_size": 12, "eos_token_id": None}
BUILD = {"max_batch_size": 3, "max_num_tokens": 48, "tokens_per_block": 16, "max_seq_len": 96}
PROMPTS = random_prompts([50, 1, 17, 50], 12)
PROMPTS[3][:40] = PROMPTS[0][:40]
TIGHT = {
    "kv_cache_config": {"max_tokens": 144, "host_cache_size": 2**20},
    "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
}
SAMPLED = {"temperature": 0.7, "seed": 5}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def started(request):
    def run(folder, kind, runtime=None, **keys):
        drafts = kind and {"decoding_type": kind, "max_draft_len": 3, "adapt_draft_len": False, **keys}
        runtime = {"speculative_config": drafts, **(runtime or {})}
        device = torch.device(request.param, 0 if request.param == "cuda" else None)
        return closing(start(folder, device=device, dtype="float32", build=BUILD, runtime=runtime))

    return run


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), **VOCAB)


@pytest.fixture(scope="module", params=["dense", "moe"])
def hybrid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, tiny_with_mtp(folder, moe=request.param == "moe", **VOCAB)


def greedy(folder, count):
    model = reference_model(folder)
    return [reference_greedy(model, prompt, count) for prompt in PROMPTS]


def steps_of(request):
    return len(set(request.outputs[0].token_times))


@pytest.mark.parametrize("runtime", [{}, TIGHT, {"disable_overlap_scheduler": True}])
def test_a_model_that_drafts_for_itself_is_always_right(runtime, started, llama, monkeypatch):
    verdicts, sample = [], Runner.sample

    def recording(runner, plan):
        sampled = sample(runner, plan)
        if plan.proposal:
            sampled.wait()
            verdicts.extend(
                zip(plan.proposal.table[:, 3].tolist(), sampled.lanes[:, 0].tolist(), strict=True)
            )
        return sampled

    with started(llama, None) as plain:
        sampled = tokens_of(generate(plain, PROMPTS, max_tokens=40, **SAMPLED))
    with started(llama, "DraftTarget", runtime, speculative_model_dir=str(llama)) as executor:
        monkeypatch.setattr(Runner, "sample", recording)
        assert tokens_of(generate(executor, PROMPTS, max_tokens=40)) == greedy(llama, 40)
        assert tokens_of(generate(executor, PROMPTS, max_tokens=40, **SAMPLED)) == sampled
        assert bool(executor.executor.scheduler.num_preemptions) == (runtime is TIGHT)
    assert all(verified == accepted for verified, accepted in verdicts)
    assert sum(accepted for _, accepted in verdicts) > 0.6 * 2 * 40 * len(PROMPTS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels")
@pytest.mark.parametrize("kind", ["DraftTarget", "MTP"])
def test_the_kernels_do_what_their_references_do(kind, llama, tmp_path, monkeypatch):
    """In Triton's interpreter, with a model that keeps its drafts and with one that replays them."""
    monkeypatch.setattr("llmctl.runtime.executor.late_words.write_runs_reference", kernels.write_runs)
    monkeypatch.setattr("llmctl.runtime.executor.drafter.accept_reference", kernels.accept)
    keys = {"speculative_model_dir": str(llama)} if kind == "DraftTarget" else {}
    tiny_with_mtp(tmp_path, **VOCAB)
    folder, found = llama if keys else tmp_path, []
    for config in (None, {"decoding_type": kind, "adapt_draft_len": False, **keys}):
        executor = start(folder, dtype="float32", build=BUILD, runtime={"speculative_config": config})
        requests = generate(executor, PROMPTS[1:3], max_tokens=24, temperature=3, seed=0)
        found.append(tokens_of(requests))
    assert found[0] == found[1]
    assert max(map(steps_of, requests)) < 18


def test_accepted_drafts_are_not_computed_again(started, llama):
    with started(llama, "DraftTarget", speculative_model_dir=str(llama)) as executor:
        (request,) = generate(executor, PROMPTS[:1], max_tokens=40)
        assert steps_of(request) < 15
        assert executor.stats.tokens <= 50 + 39 + 4  # One step is launched before the end is seen.


@pytest.mark.parametrize("vocab_size", [10, 16])
def test_a_draft_model_of_another_shape_changes_no_token(vocab_size, started, llama, tmp_path):
    options = {"vocab_size": vocab_size, "eos_token_id": None, "sliding_window": 9, "num_hidden_layers": 1}
    draft = save_tiny_model(tmp_path, "mistral", **options)
    with started(llama, "DraftTarget", speculative_model=str(draft)) as executor:
        assert tokens_of(generate(executor, PROMPTS, max_tokens=30)) == greedy(llama, 30)


def test_a_draft_model_reads_a_reused_prefix_once(started, llama):
    with started(llama, "DraftTarget", speculative_model_dir=str(llama)) as executor:
        drafter, read = executor.executor.runner.drafter, []
        draft = drafter.draft
        drafter.draft = lambda own: (
            read.extend(len(feed.token_ids) for feed in own.proposal.feeds) or draft(own)
        )
        first, second = (generate(executor, PROMPTS[:1], max_tokens=20)[0] for _ in range(2))
    assert (read, steps_of(second)) == ([51, 3], steps_of(first))


@pytest.mark.parametrize("kind", ["NGram", "MTP", "DraftTarget"])
def test_a_recurrent_state_takes_in_only_accepted_drafts(kind, started, hybrid, llama):
    keys = {"speculative_model_dir": str(llama)} if kind == "DraftTarget" else {}
    with started(hybrid[0], kind, TIGHT, **keys) as executor:
        requests = generate(executor, PROMPTS, max_tokens=30)
    assert tokens_of(requests) == greedy(hybrid[0], 30)
    assert 40 < sum(map(steps_of, requests)) < 30 * len(PROMPTS)


def test_the_mtp_heads_logits_are_those_of_transformers_modules(started, hybrid, monkeypatch):
    """The prompt comes in two chunks, and the head first drafts after some steps without drafts."""
    (folder, head), passes, draw = hybrid, [], Runner.draw

    def recording(runner, lag):
        passes[-1][1].append(runner.logits()[0].to("cpu", copy=True))
        passes[-1][2].append((drawn := draw(runner, lag))[0, 0].item())
        return drawn

    with started(folder, "MTP") as executor:
        monkeypatch.setattr(Runner, "draw", recording)
        drafter = executor.executor.runner.drafter
        draft = drafter.draft

        def noting(own):
            passes.append((own.proposal.table[0, 1] + own.lanes[0, 0].item() + 1, [], []))
            draft(own)

        drafter.draft = noting
        (request,) = generate(executor, PROMPTS[:1], max_tokens=36, min_tokens=5, temperature=3, seed=1)
    tokens = PROMPTS[0] + request.outputs[0].token_ids
    assert (
        6 < len(passes) < steps_of(request) < 30
    )  # Some drafts were accepted, as their noise is the model's.
    for length, logits, drafts in passes:
        for depth, found in enumerate(logits):
            torch.testing.assert_close(found, head.logits(tokens[:length], drafts[:depth]), atol=1e-4, rtol=0)


def test_what_cant_draft_is_refused_by_name(llama, tmp_path):
    def refusal(folder, kind, cache=None, **keys):
        drafts = {"decoding_type": kind, **{key: str(value) for key, value in keys.items()}}
        with pytest.raises(InputError) as error:
            start(folder, runtime={"speculative_config": drafts, "kv_cache_config": cache})
        return str(error.value)

    bare, other = tiny_hybrid(tmp_path / "bare"), save_tiny_model(tmp_path / "other")
    tokenizer = Tokenizer.from_file(str(other / "tokenizer.json")).to_str()
    swapped = tokenizer.replace('"a":', '"?!":').replace('"b":', '"a":').replace('"?!":', '"b":')
    (other / "tokenizer.json").write_text(swapped)
    assert "LlamaForCausalLM has no MTP head" in refusal(llama, "MTP")
    assert "has no mtp.* tensors" in refusal(bare, "MTP")
    assert "has recurrent layers" in refusal(llama, "DraftTarget", speculative_model=bare)
    assert "has another tokenizer" in refusal(llama, "DraftTarget", speculative_model=other)
    assert "speculative_model_dir: /absent/x: no such" in refusal(
        llama, "DraftTarget", speculative_model="/absent/x"
    )
    assert "all have a window" in refusal(
        llama, "DraftTarget", {"max_attention_window": [8]}, speculative_model=llama
    )
    assert "needs speculative_model_dir" in refusal(llama, "DraftTarget")
