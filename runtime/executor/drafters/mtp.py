"""Drafts by the model's own multi-token prediction head."""

from collections.abc import Callable

import numpy as np
import torch

from llmctl.runtime.artifact.program import TOKEN_IDS
from llmctl.runtime.backends.mtp_backend import MtpBackend
from llmctl.runtime.backends.sharded import with_whole_vocabulary
from llmctl.runtime.backends.torch_backend import HIDDEN, TorchBackend
from llmctl.runtime.executor.cache_tensors import cache_groups
from llmctl.runtime.executor.copies import to_device
from llmctl.runtime.executor.drafter import Accepted
from llmctl.runtime.executor.drafters.model_drafter import ModelDrafter, setup_for
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.scheduler.drafting import ACCEPTED
from llmctl.runtime.scheduler.sample_plan import Proposal
from llmctl.runtime.scheduler.speculation_checks import open_mtp_head
from llmctl.runtime.scheduler.step import Step


class MtpDrafter(ModelDrafter):
    """The head's row at a position reads the model's hidden state there, and the token that follows.

    Hidden states are not kept, so it stores its keys and values after every step, even with no drafts.
    """

    def __init__(self, main: Runner, backend: TorchBackend) -> None:
        setup = setup_for(open_mtp_head(main.setup.checkpoint), main.setup)
        self._head = MtpBackend(setup, backend)
        super().__init__(main, setup, with_whole_vocabulary(self._head, setup))
        shape = main.setup.limits.max_num_tokens, setup.checkpoint.config.hidden_size
        self._hidden = torch.zeros(shape, dtype=setup.dtype, device=setup.device)
        self._layer = list(cache_groups(main.setup).values())[self._group][0]

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return {HIDDEN: self._hidden}

    def follow(self, step: Step, state: Callable[[], dict[str, torch.Tensor]]) -> None:
        super().follow(step, state)
        self._inputs = state()

    def see_draws(self, draws: torch.Tensor) -> None:
        inputs, drawn = self._inputs, draws[:, 0].clone()
        if following := self._step.following:
            rows, tokens = to_device(np.array([*following.items()], np.int32).T.copy(), drawn.device)
            drawn[rows] = tokens
        token_ids = inputs[TOKEN_IDS].roll(-1)
        token_ids[inputs["sample_rows"][: len(drawn)]] = drawn
        state = {name: inputs[name] for name in ("positions", "blocks", "trees")}
        state |= {TOKEN_IDS: token_ids, "slots.0": inputs[f"slots.{self._layer}"]}
        self._head.store(self._runner.lasting_state() | state, self._hidden[: len(token_ids)])

    def draft(self, accepted: Accepted) -> None:
        _, table, lanes = accepted
        last_draws = table.gather(1, lanes[:, ACCEPTED, None].long() + Proposal.ROWS)[:, 0]
        self._head.hidden[: len(lanes)] = self._hidden[self._inputs["sample_rows"][last_draws]]
        self._passes(accepted, first_rows=1, lag=1)
