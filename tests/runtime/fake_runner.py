"""A runner with no model. Its cache blocks hold token ids, so any mix-up of blocks changes its output."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.backends.base import Setup
from llmctl.runtime.checkpoint import Checkpoint
from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.memory import Headroom, MemoryPlan
from llmctl.runtime.executor.runner import Launch
from llmctl.runtime.limits import Limits
from llmctl.runtime.models.config import ModelConfig

VOCAB = 16
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def next_token(context):
    return int(np.dot(context, np.arange(len(context)) % 7 + 1) + len(context)) % VOCAB


class FakeRunner:
    backend = SimpleNamespace(name="fake")

    def __init__(self, setup, num_blocks):
        self.setup, self.draws = setup, []
        self.cache = np.full((num_blocks, setup.limits.tokens_per_block), -1)

    def launch(self, step):
        limits, size = self.setup.limits, self.setup.limits.tokens_per_block
        assert len(step.token_ids) == step.counts.sum() <= limits.max_num_tokens
        assert len(set(step.seats)) == len(step.seats) <= limits.max_batch_size
        assert step.counts.min() >= 1
        tokens = iter([self.draws[-1 - token] if token < 0 else token for token in step.token_ids])
        for seat, start, count in zip(step.seats, step.starts, step.counts, strict=True):
            for position in range(start, start + count):
                self.cache[step.tables[seat, position // size], position % size] = next(tokens)
        self.draws = [
            next_token(self.cache[step.tables[seat]].ravel()[:end])
            for seat, end in zip(step.seats, step.starts + step.counts, strict=True)
        ]
        return Launch(torch.tensor([[token, 0] for token in self.draws], dtype=torch.int32))

    def close(self):
        pass


def fake_executor(build, runtime, *, tokens_per_block=4, runner_type=FakeRunner):
    config = ModelConfig.from_dict(
        {"model_type": "llama", "vocab_size": VOCAB, "eos_token_id": [0, 1], **SHAPE}
    )
    options = RuntimeConfig.from_dict(runtime)
    limits = replace(
        Limits.resolve(config, BuildConfig.from_dict(build), options), tokens_per_block=tokens_per_block
    )
    setup = Setup(
        Checkpoint(None, config, "none", "none", None), torch.device("cpu"), torch.float32, limits, options
    )
    plan = MemoryPlan.make(setup, 0, Headroom(2**40, 0, 2**40))
    return Executor(runner_type(setup, plan.num_blocks), plan)
