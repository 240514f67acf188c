"""A runner with no model. Its cache blocks hold token ids, so any mix-up of blocks changes its output."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.runner import Launch
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.memory_plan import Headroom, MemoryPlan

VOCAB = 16
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}


def visible(length, window):
    """The positions that the last of so many tokens sees."""
    return [at for at in range(length) if not window.size or at >= length - window.size or at < window.sinks]


def logits_after(views):
    """Logits that depend on every token in sight, in each group's view of the context."""
    return (
        np.random.default_rng([token + 1 for view in views for token in view]).normal(size=VOCAB).astype("f4")
    )


def plain_logits(tokens, windows):
    return logits_after([[tokens[at] for at in visible(len(tokens), window)] for window in windows])


class FakeRunner:
    backend = SimpleNamespace(name="fake", takes_adapters=True)

    def __init__(self, setup, plan):
        self.setup, self.draws, size = setup, [], setup.limits.tokens_per_block
        self.windows = [group.window for group in plan.groups]
        self.places = [
            {False: np.full((group.num_blocks, size), -1), True: np.full((group.num_host_blocks, size), -1)}
            for group in plan.groups
        ]
        self.steps = []

    def launch(self, step):
        limits, size = self.setup.limits, self.setup.limits.tokens_per_block
        assert len(step.token_ids) == step.counts.sum() <= limits.max_num_tokens - step.num_drafted
        assert len(set(step.seats)) == len(step.seats) <= limits.max_batch_size
        assert step.counts.min() >= 1
        self.steps.append(step)
        for move in step.transfers:
            places = self.places[move.group]
            places[move.to_host][move.target] = places[move.from_host][move.source]
        tokens = iter([self.draws[-1 - token] if token < 0 else token for token in step.token_ids])
        for seat, start, count in zip(step.seats, step.starts, step.counts, strict=True):
            for position, token in zip(range(start, start + count), tokens, strict=False):
                for places, tables in zip(self.places, step.tables, strict=True):
                    assert tables[seat, position // size]
                    places[False][tables[seat, position // size], position % size] = token
        rows = [self.logits(step, index, []) for index in range(len(step.seats))]
        for index, draft in step.drafts.items():
            for at, (fork, branch) in enumerate(zip(draft.forks, draft.branches, strict=True)):
                rows.append(self.logits(step, index, draft.tokens[:fork] + draft.tokens[branch : at + 1]))
        logits = torch.from_numpy(np.stack(rows))
        if step.edits:
            step.edits.apply(logits)
        self.draws = logits.argmax(1).tolist()
        return Launch(torch.tensor([[token, 0] for token in self.draws], dtype=torch.int32), logits)

    def logits(self, step, index, guesses):
        end, views = step.starts[index] + step.counts[index], []
        for places, tables, window in zip(self.places, step.tables, self.windows, strict=True):
            context = places[False][tables[step.seats[index]]].ravel()[:end].tolist() + guesses
            views.append([context[at] for at in visible(len(context), window)])
        return logits_after(views)

    def close(self):
        pass


def fake_executor(build, runtime, *, tokens_per_block=4, runner_type=FakeRunner, shape=None):
    config = ModelConfig.from_dict(
        {"model_type": "llama", "vocab_size": VOCAB, "eos_token_id": [0, 1], **SHAPE, **(shape or {})}
    )
    options = RuntimeConfig.from_dict(runtime)
    limits = replace(
        Limits.resolve(config, BuildConfig.from_dict(build), options), tokens_per_block=tokens_per_block
    )
    setup = Setup(
        Checkpoint(None, config, "none", "none", None), torch.device("cpu"), torch.float32, limits, options
    )
    plan = MemoryPlan.make(setup, 0, Headroom(2**40, 0, 2**40))
    return Executor(runner_type(setup, plan), plan)
