"""Running one engine on all ranks. Rank 0 schedules, and every rank runs the steps that it sends."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.host.team import Team
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.parallel import group
from llmctl.runtime.parallel.follower import Follower
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.link import Kind
from llmctl.runtime.parallel.messages import Job, pack, unpack
from llmctl.runtime.parallel.steps import StepCodec, pack_plan, unpack_plan
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.sample_plan import SamplePlan
from llmctl.runtime.scheduler.step import Step

Loader = Callable[[Job, Team], Runner]
"""Loads a rank's share of the engine that a job names."""


def lead(
    leader: Leader, job: Job, load: Callable[[Team], tuple[Runner, MemoryPlan]], *, owned: bool
) -> tuple[Runner, MemoryPlan]:
    """Have the other ranks load the job while `load` runs here. `owned` ranks end with the runner."""
    if leader.busy:
        raise InputError("the ranks are running another engine; shut that down first")
    with leader.together():
        leader.busy = True
        leader.send(Kind.VALUE, pack(job))
        runner, plan = load(leader)
        leader.gather(None)  # A rank that can't start fails the start, not the first request.
    return LeadingRunner(runner, leader, owned), plan


class LeadingRunner(Runner):
    """Sends each step to the other ranks and then launches it here. No answer is awaited.

    All ranks gather the same logits, and a draw depends on nothing else but the orders. So each already
    holds the tokens that the next step names by their rows, and steps overlap as they do on one device.
    """

    def __init__(self, runner: Runner, leader: Leader, owned: bool) -> None:
        self.setup, self.backend = runner.setup, runner.backend
        self._runner, self._leader, self._owned = runner, leader, owned
        self._codec = StepCodec(runner.setup.limits)

    def forward(self, step: Step) -> None:
        with self._leader.together(), _own_cores(self.setup):
            self._leader.send(Kind.STEP, self._codec.pack(step))
            self._runner.forward(step)

    def logits(self) -> torch.Tensor:
        with self._leader.together():
            logits = self._runner.logits()
        return logits

    def sample(self, plan: SamplePlan) -> Sampled:
        with self._leader.together(), _own_cores(self.setup):
            self._leader.send(Kind.STEP, pack_plan(plan))
            sampled = self._runner.sample(plan)
        return replace(sampled, wait=self._leader.together()(sampled.wait))

    def close(self) -> None:
        leader = self._leader
        del self.backend
        try:
            leader.send(Kind.END)
            self._runner.close()  # First, because NCCL can't end while a CUDA graph holds its kernels.
            leader.busy = False
        finally:
            if self._owned:
                leader.close()


def serve(follower: Follower, load: Loader) -> None:
    """Run rank 0's engines, one after another, until it has no more."""
    logging.getLogger("llmctl").setLevel(logging.ERROR)  # It would repeat what rank 0 says.
    while order := follower.receive():
        runner = load(unpack(order, Job), follower)
        follower.gather(None)
        with _own_cores(runner.setup):
            _follow(follower, runner)
        runner.close()
    group.leave()


def _follow(follower: Follower, runner: Runner) -> None:
    codec, earlier = StepCodec(runner.setup.limits), None
    while order := follower.receive():
        runner.forward(codec.unpack(order))
        if earlier:  # A runner has buffers for two steps in flight.
            earlier.wait()
        if not (order := follower.receive()):
            return
        earlier = runner.sample(unpack_plan(order))


@contextlib.contextmanager
def _own_cores(setup: Setup) -> Iterator[None]:
    """Ranks that share a CPU share its cores. Surplus threads would spin in each other's way."""
    before = torch.get_num_threads()
    share = max(1, before * setup.num_devices // setup.num_ranks)
    if share != before:
        torch.set_num_threads(share)
    try:
        yield
    finally:
        if share != before:
            torch.set_num_threads(before)
