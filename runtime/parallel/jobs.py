"""Running one engine on all ranks. Rank 0 schedules, and every rank runs the steps that it sends."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.manifest import CHECKPOINT
from llmctl.runtime.engine import Engine
from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.runner import Launch, Runner
from llmctl.runtime.host import store
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.parallel import group
from llmctl.runtime.parallel.follower import Follower
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.link import Kind, decode, encode
from llmctl.runtime.parallel.steps import StepCodec
from llmctl.runtime.scheduler.step import Step
from llmctl.runtime.text.tokenizer import load_tokenizer

EngineFinder = Callable[[Recipe], Engine]
"""Gives a rank the engine for a recipe, on a machine that lacks rank 0's folder."""


class Job(NamedTuple):
    folder: Path
    checkpoint_digest: str
    recipe: dict


def lead(engine: Engine, recipe: Recipe, leader: Leader, *, owned: bool) -> Executor:
    """Start the engine on all ranks. If they are `owned`, they end when the executor is closed."""
    if leader.busy:
        raise InputError("the ranks are running another engine; shut that down first")
    try:
        tokenizer = load_tokenizer(engine.checkpoint.folder, recipe.trust_remote_code)
        with leader.together():
            leader.busy = True
            leader.send(Kind.VALUE, encode(Job(engine.folder, _digest(engine), recipe.to_dict())))
            runner, plan = engine.load(recipe, leader)
            leader.gather(None)  # A rank that can't start fails the start, not the first request.
    except BaseException:
        if owned:
            leader.close()
        raise
    leading = LeadingRunner(runner, leader, owned)
    try:
        return Executor(leading, plan, tokenizer)
    except BaseException:
        leading.close()
        raise


class LeadingRunner(Runner):
    """Sends each step to the other ranks and then launches it here. No answer is awaited.

    All ranks gather the same logits, and a draw depends on nothing else but the step. So each already
    holds the tokens that the next step names by their rows, and steps overlap as they do on one device.
    """

    def __init__(self, runner: Runner, leader: Leader, owned: bool) -> None:
        self.setup, self.backend = runner.setup, runner.backend
        self._runner, self._leader, self._owned = runner, leader, owned
        self._codec = StepCodec(runner.setup.limits)

    def launch(self, step: Step) -> Launch:
        with self._leader.together(), _own_cores(self.setup):
            self._leader.send(Kind.STEP, self._codec.pack(step))
            launch = self._runner.launch(step)
        return replace(launch, wait=self._leader.together()(launch.wait))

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


def serve(follower: Follower, find_engine: EngineFinder | None = None) -> None:
    """Run rank 0's engines, one after another, until it has no more."""
    logging.getLogger("llmctl").setLevel(logging.ERROR)  # It would repeat what rank 0 says.
    while order := follower.receive():
        job: Job = decode(order)
        recipe = Recipe.from_dict(job.recipe)
        runner, _ = _same_engine(job, recipe, find_engine).load(recipe, follower)
        follower.gather(None)
        with _own_cores(runner.setup):
            _follow(follower, runner)
        runner.close()
    group.leave()


def _follow(follower: Follower, runner: Runner) -> None:
    codec, earlier = StepCodec(runner.setup.limits), None
    while order := follower.receive():
        launch = runner.launch(codec.unpack(order))
        if earlier:  # A runner has buffers for two steps in flight.
            earlier.wait()
        earlier = launch


def _same_engine(job: Job, recipe: Recipe, find_engine: EngineFinder | None) -> Engine:
    if find_engine is None:
        engine = Engine.open(job.folder)
    else:
        with contextlib.suppress(InputError):
            if _digest(engine := Engine.open(job.folder)) == job.checkpoint_digest:
                return engine
        engine = find_engine(recipe)
    if _digest(engine) != job.checkpoint_digest:
        raise InputError(
            f"the checkpoint in {engine.folder} is not the one that rank 0 runs; "
            f"copy rank 0's {job.folder} to every machine, and name it with --engine"
        )
    return engine


def _digest(engine: Engine) -> str:
    """Of what the ranks compute with. A calibration's record differs between equal checkpoints."""
    files = engine.manifest.files
    names = [name for name in files if name.startswith(CHECKPOINT) and not name.endswith("calibration.json")]
    return store.value_digest({name: files[name].sha256 for name in names})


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
