"""The host's cost for a step, with no model: it should grow with the batch and not with the queue.

python -m tools.scheduler_cost
"""

import time
from typing import Any

import torch

from llmctl.runtime.executor.batch import Inputs
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.sample_plan import SamplePlan
from llmctl.runtime.scheduler.step import Step
from tests.runtime.fake_runner import FakeRunner, fake_executor

STEPS = 200


class IdleRunner(FakeRunner):
    """Builds each step's tensors, and computes nothing."""

    def __init__(self, setup: Setup, *_: Any) -> None:
        self.setup, self.inputs = setup, Inputs(setup)

    def forward(self, step: Step) -> None:
        self.inputs.upload(step, self.inputs.shape_of(step))
        self.count = len(step.slots)

    def sample(self, plan: SamplePlan) -> Sampled:
        return Sampled(torch.zeros(self.count, 2, dtype=torch.int32), [], [], time.perf_counter)


def milliseconds_a_step(batch: int, queued: int) -> float:
    executor = fake_executor({"max_batch_size": batch}, {}, tokens_per_block=64, runner_type=IdleRunner)
    params = SamplingParams(max_tokens=128, ignore_eos=True)
    for index in range(batch + queued):
        executor.submit([index >> shift & 15 for shift in range(0, 16, 4)] * 32, params)
    start = time.process_time()
    for _ in range(STEPS):
        executor.step()
    return (time.process_time() - start) / STEPS * 1000


if __name__ == "__main__":
    torch.set_num_threads(1)
    for batch in (16, 256, 1024):
        costs = (min(milliseconds_a_step(batch, queued) for _ in range(3)) for queued in (3_000, 30_000))
        print("batch {:5}: {:.3f} ms a step with 3,000 queued, {:.3f} with 30,000".format(batch, *costs))
