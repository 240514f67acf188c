"""What drafters that run a model share: a runner of their own, which makes one draft token a pass."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.backends.base import Backend
from llmctl.runtime.checkpoint.cache_specs import sees_everything
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.cache_tensors import cache_dtype, cache_groups
from llmctl.runtime.executor.drafter import Accepted, Drafter
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.drafting import ACCEPTED, DRAWN
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.sample_plan import Proposal
from llmctl.runtime.scheduler.step import Chains, Step

MOST_TOKENS = 2048
"""Of a drafter's step. More would only take memory from the KV cache."""


def setup_for(checkpoint: Checkpoint, setup: Setup) -> Setup:
    """A drafter's. A lane has two rows at most, and the model's graph sizes say nothing of its own."""
    limits, options = setup.limits, setup.options
    rows = min(2 * limits.max_batch_size, limits.max_scored_rows)
    own = RuntimeConfig.from_dict({"use_cuda_graph": options.use_cuda_graph})
    own.speculative_config = options.speculative_config
    own.kv_cache_config.dtype = options.kv_cache_config.dtype
    limits = replace(limits, max_batch_size=rows, max_num_tokens=min(limits.max_num_tokens, MOST_TOKENS))
    return replace(setup, checkpoint=checkpoint, limits=limits, options=own)


class ModelDrafter(Drafter):
    """Its keys and values lie in blocks with the same ids as those of the model's layers that see everything.

    So they need no manager, and are shared, copied and offloaded with the model's.
    """

    def __init__(self, main: Runner, setup: Setup, backend: Backend) -> None:
        self._runner, self.weight_bytes = main.for_drafts(setup, backend), backend.weight_bytes
        self.token_bytes = setup.checkpoint.config.sequence_bytes(1, cache_dtype(setup).itemsize)
        self._group = [sees_everything(spec) for spec in cache_groups(main.setup)].index(True)
        self._num_groups = len(cache_groups(setup))

    def rehearse(self) -> int:
        return self._runner.rehearse()

    def allocate(self, plan: MemoryPlan) -> None:
        self._runner.allocate(replace(plan, groups=[plan.groups[self._group]] * self._num_groups))

    def follow(self, step: Step, state: Callable[[], dict[str, torch.Tensor]]) -> None:
        self._step, moves = step, [move for move in step.transfers if move.group == self._group]
        self._runner.move([move._replace(group=own) for move in moves for own in range(self._num_groups)])

    def _step_of(self, slots: np.ndarray, starts: np.ndarray, count: int, token_ids: list[int]) -> Step:
        """So many tokens of each of the sequences that have these slots in the model's step."""
        table = self._step.tables[self._group]
        tables = np.broadcast_to(table, (self._num_groups, *table.shape))
        counts = np.full(len(slots), count)
        return Step(tables, self._step.settings, slots, starts, counts, token_ids, ahead=self._step.ahead)

    def _passes(self, accepted: Accepted, first_rows: int, lag: int) -> None:
        """The first pass reads each lane's last few tokens. A token's row lies `lag` before its position."""
        table, own = accepted.proposal.table, self._runner.lanes[: len(accepted.lanes)]
        own.copy_(accepted.lanes)
        column = own[:, ACCEPTED, None].long() + DRAWN
        for depth in range(table[0, Proposal.PROPOSED]):
            going = table[table[:, Proposal.PROPOSED] > depth]  # The longest drafts come first.
            count, lanes = 1 if depth else first_rows, np.arange(len(going))
            first = depth + 1 - count
            starts = going[:, Proposal.LENGTH] + first - lag
            step = self._step_of(going[:, Proposal.SLOT], starts, count, [0] * (count * len(going)))
            step.chains = Chains(lanes, lanes, going[:, Proposal.VERIFIED], DRAWN + first)
            self._runner.forward(step)
            column += 1
            own.scatter_(1, column[: len(going)], self._runner.draw(lag)[:, :1])
        accepted.lanes.copy_(own)
