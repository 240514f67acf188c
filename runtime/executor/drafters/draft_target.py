"""Drafts by a smaller model with the same tokenizer. It draws with the same noise as the model will."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist

from llmctl.runtime.artifact.program import TOKEN_IDS
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.drafter import Accepted
from llmctl.runtime.executor.drafters.model_drafter import ModelDrafter, setup_for
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.plugins.collective import collective
from llmctl.runtime.scheduler.sample_plan import Proposal


class DraftTarget(ModelDrafter):
    """It runs only while drafts are wanted, and then first reads what it missed. Each rank has all of it."""

    def __init__(self, main: Runner, checkpoint: Checkpoint) -> None:
        setup, self._has_ranks = setup_for(checkpoint, main.setup), main.setup.num_ranks > 1
        super().__init__(main, setup, _SameVocabulary(setup, main.setup.checkpoint.config.vocab_size))

    def feed(self, proposal: Proposal) -> None:
        size = self._runner.setup.limits.max_num_tokens
        for lane, start, token_ids in proposal.feeds:
            slots = proposal.table[[lane], Proposal.SLOT]
            for at in range(0, len(token_ids), size):
                chunk = token_ids[at : at + size].tolist()
                self._runner.forward(self._step_of(slots, np.array([start + at]), len(chunk), chunk))

    def draft(self, accepted: Accepted) -> None:
        self._passes(accepted, first_rows=2, lag=0)  # If all drafts were accepted, it has not read the last.
        if self._has_ranks:  # Their own logits might differ in the last bits.
            with collective():
                dist.broadcast(accepted.lanes, 0)


class _SameVocabulary(TorchBackend):
    """Models with one tokenizer may pad their vocabularies differently."""

    def __init__(self, setup: Setup, vocab_size: int) -> None:
        super().__init__(setup)
        self._own_size, self._size = setup.checkpoint.config.vocab_size, vocab_size

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if self._own_size < self._size:
            state = {**state, TOKEN_IDS: state[TOKEN_IDS].clamp(max=self._own_size - 1)}
        return super().forward(state)[:, : self._size].contiguous()
