"""A stateful property test: arrivals, cancels and stops on a tiny cache, under every option."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llmctl.recipes.errors import InputError
from llmctl.runtime.scheduler.params import SamplingParams
from tests.runtime.fake_runner import VOCAB, fake_executor, plain_logits
from tests.runtime.helpers import drain

MAX_SEQ_LEN = 48
BUILDS = st.fixed_dictionaries(
    {"max_batch_size": st.integers(1, 6), "max_num_tokens": st.sampled_from([1, 3, 8, 24, 90])}
)
CACHES = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(12, 90),
        "enable_block_reuse": st.sampled_from([True, True, False]),
        "enable_partial_reuse": st.booleans(),
        "copy_on_partial_reuse": st.booleans(),
        "host_cache_size": st.sampled_from([0, 600, 5000]),
        "max_attention_window": st.sampled_from([None, None, [5], [1, 9], [6, 99]]),
        "sink_token_length": st.sampled_from([None, 2, 5]),
    }
)
POLICIES = st.fixed_dictionaries(
    {
        "capacity_scheduler_policy": st.sampled_from(
            ["GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"]
        ),
        "context_chunking_policy": st.sampled_from(["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"]),
    }
)
SPECULATION = [
    None,
    None,
    {"decoding_type": "NGram", "max_draft_len": 3},
    {"decoding_type": "NGram", "max_draft_len": 2, "adapt_draft_len": False},
    {"decoding_type": "NGram", "max_draft_len": 5, "adapt_draft_len": False},
    {"decoding_type": "Lookahead", "max_window_size": 2, "max_verification_set_size": 2},
    {"decoding_type": "Lookahead", "max_window_size": 3, "max_ngram_size": 2},
]
RUNTIMES = st.fixed_dictionaries(
    {
        "enable_chunked_prefill": st.sampled_from([True, True, False]),
        "disable_overlap_scheduler": st.booleans(),
        "kv_cache_config": CACHES,
        "scheduler_config": POLICIES,
        "speculative_config": st.sampled_from(SPECULATION),
    }
)
KINDS = [
    {},
    {},
    {"n": 2},
    {"beam_width": 3, "n": 2},
    {"min_tokens": 1},
    {"presence_penalty": 2.0},
    {"cache_priority": 10},
    {"logit_bias": {3: 1.0, 4: -np.inf}},
    {"bad_token_ids": [[token, token + 1] for token in range(2, VOCAB - 1)]},
]
RECURRENT = st.sampled_from([(), (), (), (0,), (1,), (0, 1)])
"""The layers that keep a state in place of keys and values."""


class Traffic(RuleBasedStateMachine):
    @initialize(
        build=BUILDS, runtime=RUNTIMES, recurrent=RECURRENT, free=st.sampled_from([2**40, 2500, 6000])
    )
    def start(self, build, runtime, recurrent, free):
        build, self.recurrent = {**build, "max_seq_len": MAX_SEQ_LEN, "max_beam_width": 3}, recurrent
        self.executor = fake_executor(build, runtime, recurrent=recurrent, free=free if recurrent else 2**40)
        self.windows = {
            key: runtime["kv_cache_config"][key] for key in ("max_attention_window", "sink_token_length")
        }
        self.requests, self.history = [], [[2] * 20, list(range(VOCAB))]

    def expected(self, prompt, params):
        if params.beam_width > 1:  # Alone, with all the room it wants.
            build = {"max_seq_len": MAX_SEQ_LEN, "max_beam_width": 3, "max_batch_size": 8}
            roomy = fake_executor(build, {"kv_cache_config": self.windows}, recurrent=self.recurrent)
            request = roomy.submit(prompt, params)
            drain(roomy)
            return [(output.token_ids, output.finish_reason) for output in request.outputs]
        new = []
        while len(new) < params.max_tokens and len(prompt + new) < MAX_SEQ_LEN:
            logits = plain_logits(prompt + new, self.executor.executor.runner.specs)
            for token, bias in (params.logit_bias or {}).items():
                logits[token] += bias
            logits[new] -= params.presence_penalty
            for first, second in params.bad_token_ids or ():
                logits[second] -= np.inf if (prompt + new)[-1] == first else 0
            if len(new) < params.min_tokens and not params.ignore_eos:
                logits[:2] = -np.inf
            new.append(int(logits.argmax()))
            if new[-1] in (0, 1) and not params.ignore_eos:
                return [(new, "stop")] * params.n
        return [(new, "length")] * params.n

    @rule(data=st.data(), count=st.integers(1, 4))
    def submit(self, data, count):
        for _ in range(count):
            shared = data.draw(st.sampled_from(self.history))[: data.draw(st.integers(0, 35))]
            prompt = shared + data.draw(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=6))
            lengths = {"max_tokens": data.draw(st.integers(1, 20)), "ignore_eos": data.draw(st.booleans())}
            params = SamplingParams(**lengths, **data.draw(st.sampled_from(KINDS)))
            try:
                request = self.executor.submit(prompt, params)
            except InputError:
                continue
            self.requests.append((request, self.expected(prompt, params)))
            self.history.append(prompt + self.requests[-1][1][0][0])

    @rule(times=st.integers(1, 12))
    def step(self, times):
        for _ in range(times):
            self.executor.step()
            self.blocks_are_accounted_for()

    @precondition(lambda self: self.requests)
    @rule(data=st.data(), forget=st.sampled_from([False, False, True]))
    def cancel(self, data, forget):
        self.executor.cancel(data.draw(st.sampled_from(self.requests))[0])
        if forget:
            self.executor.reset_prefix_cache()

    @invariant()
    def blocks_are_accounted_for(self):
        scheduler = self.executor.executor.scheduler
        for group, pool in enumerate(scheduler.cache.pools):
            held = Counter(
                block for sequence in scheduler.running for block in sequence.blocks[group] if block
            )
            assert held == {block: count for block, count in enumerate(pool.holders) if count}
            assert pool.num_free == pool.capacity - len(held)
            places = [(entry.on_host, entry.block) for entry in pool.index.entries.values()]
            assert len(set(places)) == len(places)

    def teardown(self):
        if not hasattr(self, "executor"):
            return
        for _ in range(20_000):
            if self.executor.has_work:
                self.step(1)
        assert not self.executor.has_work
        assert not self.executor.executor.scheduler.running
        for request, expected in self.requests:
            for output, (tokens, reason) in zip(request.outputs, expected, strict=True):
                if output.finish_reason == "cancelled":
                    assert output.token_ids == tokens[: len(output.token_ids)]
                else:
                    assert (output.token_ids, output.finish_reason) == (tokens, reason)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=400, stateful_step_count=20)
