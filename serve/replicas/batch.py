"""`llmctl run --replicas`: Ray Data hands the parts to the engines, and repeats those of one that dies."""

import logging
from collections.abc import Generator

from llmctl.api.batch_run import PARTS_AT_ONCE, Job, Part, PartRunner
from llmctl.recipes.errors import LlmctlError
from llmctl.serve.replicas import cluster


def run_on_replicas(job: Job, parts: list[Part], count: int) -> Generator[Part, None, None]:
    count = min(count, len(parts))
    with cluster.connected(job.recipe, job.engine, count) as resources:
        import ray.data
        from ray.exceptions import RayError

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        pool = ray.data.ActorPoolStrategy(
            size=count,
            max_tasks_in_flight_per_actor=PARTS_AT_ONCE,
            max_concurrent_calls_per_actor=PARTS_AT_ONCE,
            enable_true_multi_threading=True,
        )
        dataset = ray.data.from_items(parts, override_num_blocks=len(parts))
        try:
            yield from dataset.map(
                PartRunner, fn_constructor_args=[job], compute=pool, **resources
            ).iter_rows()
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise LlmctlError(f"a replica failed ({cause}); the same command resumes the run") from error
