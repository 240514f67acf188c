"""The choice of the draft length, on a simulated clock."""

import pytest

from llmctl import SamplingParams
from llmctl.runtime.scheduler.draft_length import DraftLength
from tests.runtime.fake_runner import FakeRunner, fake_executor
from tests.runtime.helpers import drain


def tokens_a_second(lengths, chance, seconds_a_draft, steps=3000, fixed=None):
    """Of 8 sequences, whose step takes 1 s without drafts. Exactly `chance` of them go on at each depth."""
    tokens, clock, verified = 0, 0.0, 0
    for _ in range(steps):
        proposed = lengths.choose(8, 4) if fixed is None else fixed
        accepted = [
            sum(row < 8 * chance ** (depth + 1) - 0.5 for depth in range(verified)) for row in range(8)
        ]
        seconds = 1 + seconds_a_draft * (verified + proposed) / 2
        if verified:
            lengths.count(8, [(verified, each) for each in accepted])
        lengths.time(8, verified, proposed, seconds, caught_up=False)
        tokens, clock, verified = tokens + 8 + sum(accepted), clock + seconds, proposed
    return tokens / clock


@pytest.mark.parametrize("seconds_a_draft", [0.01, 0.1, 0.3, 1.0])
@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.9])
def test_it_comes_within_3_percent_of_the_best_fixed_length(chance, seconds_a_draft):
    best = max(tokens_a_second(DraftLength(4), chance, seconds_a_draft, 100, length) for length in range(5))
    assert tokens_a_second(DraftLength(4), chance, seconds_a_draft, 1000) > 0.97 * best


def test_it_drafts_again_once_that_pays():
    lengths = DraftLength(4)
    assert 0.97 * 8 < tokens_a_second(lengths, 0.0, 0.1, 1000) < 8
    assert tokens_a_second(lengths, 0.9, 0.1, 1000) > 2 * 8


def test_it_soon_stops_drafting_once_nothing_is_accepted():
    lengths, drafted, verified = DraftLength(4), [], 0
    for step in range(1000):
        drafted.append(proposed := lengths.choose(1, 4))
        if verified:
            lengths.count(1, [(verified, verified * (step < 700 and step % 2))])
        lengths.time(1, verified, proposed, 1 + 0.15 * bool(verified), caught_up=False)
        verified = proposed
    assert drafted[600:700].count(0) < 10
    assert drafted[800:].count(0) > 160


def test_stalls_of_the_machine_do_not_end_the_drafting():
    lengths, drafted, verified = DraftLength(4), 0, 0
    for step in range(1000):
        proposed = lengths.choose(1, 4)
        if verified:
            lengths.count(1, [(verified, verified)])
        lengths.time(1, verified, proposed, 1 + 0.1 * verified + 500 * (step % 7 > 4), caught_up=False)
        drafted, verified = drafted + proposed, proposed
    assert drafted > 3700


def test_a_busy_spell_of_the_host_does_not_end_the_drafting():
    lengths, drafted, verified = DraftLength(4), [], 0
    for step in range(400):
        drafted.append(proposed := lengths.choose(1, 4))
        if verified:
            lengths.count(1, [(verified, step % 2)])
        seconds = 2.5 if verified and 200 <= step < 225 else 1 + 0.02 * verified
        lengths.time(1, verified, proposed, seconds, caught_up=False)
        verified = proposed
    assert drafted[200:].count(0) < 12


class Timed(FakeRunner):
    """A step takes a second, and a tenth more for each row."""

    now = 0.0

    def sample(self, plan):
        sampled = super().sample(plan)
        self.now = now = self.now + 1 + 0.1 * self.steps[-1].rows().sum()
        sampled.wait = lambda: now
        return sampled


@pytest.mark.parametrize(("accuracy", "least", "most"), [(0.0, 0.97, 1.0), (1.0, 2.3, 5.0)])
def test_an_executor_loses_little_by_bad_drafts_and_gains_by_good_ones(accuracy, least, most, monkeypatch):
    monkeypatch.setattr(Timed, "accuracy", accuracy)
    seconds = []
    for drafts in (None, {"decoding_type": "NGram"}):
        runtime = {"speculative_config": drafts, "kv_cache_config": {"max_attention_window": [4]}}
        executor = fake_executor({"max_seq_len": 512, "max_batch_size": 2}, runtime, runner_type=Timed)
        executor.submit([3, 4], SamplingParams(max_tokens=500, ignore_eos=True, n=2, temperature=0))
        drain(executor)
        seconds.append(executor.executor.runner.now)
    assert least < seconds[0] / seconds[1] <= most
