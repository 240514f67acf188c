"""A runner with no model. Its cache blocks hold token ids, so any mix-up of blocks changes its output."""

import time
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import torch

from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.cache_specs import PagedKV, RecurrentState, StateTensor
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.drafter import accept
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.executor.logits_processor import LogitsProcessor
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.executor.start import plan_memory
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.drafting import ACCEPTED, DRAWN, GIVEN, lane_width
from llmctl.runtime.scheduler.headroom import Headroom

VOCAB = 16
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
STATE = RecurrentState((StateTensor("history", (64,)),))
"""The fake runner's recurrent state is the list of all tokens that it has taken in."""


def visible(length, spec):
    """The positions that the last of so many tokens sees."""
    window, sinks = (spec.window, spec.sinks) if isinstance(spec, PagedKV) else (0, 0)
    return [at for at in range(length) if not window or at >= length - window or at < sinks]


def logits_after(views):
    """Logits that depend on every token in sight, in each group's view of the context."""
    seed = [token + 1 for view in views for token in view]
    return np.random.default_rng(seed).normal(size=VOCAB).astype("f4")


def plain_logits(tokens, specs):
    return logits_after([[tokens[at] for at in visible(len(tokens), spec)] for spec in specs])


class FakeRunner:
    """Draws greedily, with the real processing of logits."""

    backend = SimpleNamespace(name="fake", takes_adapters=True)
    accuracy = 0.75

    def __init__(self, setup, plan):
        self.setup, self.specs, self.steps = setup, [group.spec for group in plan.groups], []
        self.places = [
            {
                False: dict.fromkeys(range(group.num_blocks), ()),
                True: dict.fromkeys(range(group.num_host_blocks), ()),
            }
            for group in plan.groups
        ]
        self.processor = LogitsProcessor(setup.limits.max_batch_size, VOCAB, setup.device)
        self.lanes = torch.zeros(setup.limits.max_batch_size, lane_width(32), dtype=torch.int32)
        self.histories, self.luck = defaultdict(list), np.random.default_rng(0)

    def forward(self, step):
        limits = self.setup.limits
        assert len(step.token_ids) == step.counts.sum() <= step.rows().sum() <= limits.max_num_tokens
        assert len(set(step.slots)) == len(step.slots) <= limits.max_batch_size
        assert step.counts.min() >= 1
        assert step.num_drafted <= limits.max_scored_rows
        self.steps.append(step)
        for move in step.transfers:
            places = self.places[move.group]
            assert move.target in places[move.to_host]
            places[move.to_host][move.target] = places[move.from_host][move.source]
        ids = iter([int(self.draws[-1 - token, 0]) if token < 0 else token for token in step.token_ids])
        chunks = [
            (start, list(islice(ids, count))) for start, count in zip(step.starts, step.counts, strict=True)
        ]
        guesses = self.follow_chains(step, chunks) if step.chains else {}
        for index, (start, tokens) in enumerate(chunks):
            for spec, places, tables in zip(self.specs, self.places, step.tables, strict=True):
                cached = guesses.get(index, []) if isinstance(spec, PagedKV) else []
                for position, token in enumerate(tokens + cached, start):
                    self.write(spec, places[False], tables[step.slots[index]], position, token)
        ends = [start + len(tokens) for start, tokens in chunks]
        rows = [self.logits_of(step, index, end, []) for index, end in enumerate(ends)]
        for index, draft in step.drafts.items():
            tokens = guesses.get(index, draft.tokens)
            for at, (fork, branch) in enumerate(zip(draft.forks, draft.branches, strict=True)):
                rows.append(self.logits_of(step, index, ends[index], tokens[:fork] + tokens[branch : at + 1]))
        self.unsampled = torch.from_numpy(np.stack(rows))

    def follow_chains(self, step, chunks):
        """Put the lanes' tokens into the chunks. Returns the drafts."""
        guesses, chains = {}, step.chains
        for row, lane, unsure in zip(
            chains.rows, self.lanes[chains.lanes].tolist(), chains.unsure, strict=True
        ):
            accepted, start = lane[ACCEPTED], chunks[row][0]
            assert accepted <= unsure
            drawn = lane[DRAWN : DRAWN + accepted + 1]
            chunks[row] = (start, drawn) if chains.replays else (start + accepted, drawn[-1:])
            guesses[row] = lane[DRAWN + accepted + 1 :][: step.drafted()[row]]
        return guesses

    def sample(self, plan):
        settings, self.draws = (torch.zeros(len(self.unsampled), n, dtype=torch.int32) for n in (8, 2))
        sampled = Sampled(*self.processor.sample(self.unsampled, settings, plan, self.draws), self.clock)
        if proposal := plan.proposal:
            lanes = accept(proposal, torch.from_numpy(proposal.table), self.draws, self.lanes).lanes
            self.draft(proposal, lanes.numpy())
            sampled.lanes = lanes.clone()
        return sampled

    def clock(self):
        return time.perf_counter()

    def draft(self, proposal, lanes):
        """Guess from the tokens that a drafter is told of, and mostly right."""
        for lane, start, token_ids in proposal.feeds:
            self.histories[proposal.table[lane, proposal.SLOT]][start:] = token_ids.tolist()
        for lane, own in zip(lanes, proposal.table, strict=True):
            if own[proposal.PROPOSED]:
                known, first = self.histories[own[proposal.SLOT]], DRAWN + lane[ACCEPTED] + 1
                assert (len(known), known[-1]) == (own[proposal.LENGTH], lane[GIVEN])
                known += lane[DRAWN:first].tolist()
                for at in range(first, first + own[proposal.PROPOSED]):
                    right = plain_logits(known + lane[first:at].tolist(), self.specs).argmax()
                    lane[at] = (right + (self.luck.random() > self.accuracy)) % VOCAB

    def write(self, spec, blocks, table, position, token):
        if isinstance(spec, PagedKV):
            at, offset = divmod(position, self.setup.limits.tokens_per_block)
            kept = blocks[table[at]][:offset]
        else:
            at, kept = 0, blocks[table[0]] if position else ()
            assert len(kept) == position
        assert table[at]
        blocks[table[at]] = (*kept, token)

    def logits_of(self, step, index, end, guesses):
        size, views = self.setup.limits.tokens_per_block, []
        for spec, places, tables in zip(self.specs, self.places, step.tables, strict=True):
            table, blocks = tables[step.slots[index]], places[False]

            def token_at(at, spec=spec, table=table, blocks=blocks):
                if at >= end:
                    return guesses[at - end]
                return (
                    blocks[table[at // size]][at % size]
                    if isinstance(spec, PagedKV)
                    else blocks[table[0]][at]
                )

            views.append([token_at(at) for at in visible(end + len(guesses), spec)])
        return logits_after(views)

    def close(self):
        pass


def fake_executor(
    build, runtime, *, tokens_per_block=4, runner_type=FakeRunner, shape=None, recurrent=(), free=2**40
):
    """The layers that are `recurrent` keep a state in place of keys and values."""
    config = ModelConfig.from_dict(
        {"model_type": "llama", "vocab_size": VOCAB, "eos_token_id": [0, 1], **SHAPE, **(shape or {})}
    )
    specs = [STATE if layer in recurrent else spec for layer, spec in enumerate(config.cache_specs)]
    config = type("WithSpecs", (ModelConfig,), {"cache_specs": specs})(**vars(replace(config)))
    options = RuntimeConfig.from_dict(runtime)
    limits = replace(
        Limits.resolve(config, BuildConfig.from_dict(build), options), tokens_per_block=tokens_per_block
    )
    setup = Setup(
        Checkpoint(None, config, "none", "none", None), torch.device("cpu"), torch.float32, limits, options
    )
    plan = plan_memory(setup, 0, Headroom(2**40, 0, free))
    return InprocClient(runner_type(setup, plan), plan)
