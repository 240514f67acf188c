"""The requests of a search: some to search on, and others that only finalists see."""

import statistics
from dataclasses import replace

from llmctl.bench.draws import arrival_times
from llmctl.bench.ideal_schedule import RequestShape
from llmctl.bench.workload import Target, Workload, default_count, make_workload
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.errors import InputError

SAMPLED = 64
"""So many synthetic requests give the mean lengths."""


class Requests:
    """Synthetic requests are drawn anew for each run. A data set's alternate between two halves."""

    def __init__(self, config: BenchConfig, target: Target) -> None:
        self._target, self.most = target, config.num_requests
        """`most` is how many requests a run can have."""
        if not config.dataset:
            self._pool = make_workload(config.model_copy(update={"num_requests": SAMPLED}), target)
        else:
            busiest = config.model_copy(
                update={"concurrency": config.concurrency or target.limits.max_batch_size}
            )
            wanted = 2 * (config.num_requests or default_count(busiest, target))
            self._pool = make_workload(config.model_copy(update={"num_requests": None}), target, most=wanted)
            self.most = len(self._pool) // 2
            if self.most < (config.num_requests or 1):
                raise InputError(
                    f"{config.dataset} holds {len(self._pool)} requests, but `tune` needs "
                    f"{2 * (config.num_requests or 1)}, since it keeps half of them to check the winner on"
                )
        isl, osl = map(statistics.fmean, (map(len, self._pool.prompts), self._pool.output_lengths))
        self.shape = RequestShape(round(isl), round(osl), config.prefix_len)
        """The mean request."""

    @property
    def digest(self) -> str:
        return self._pool.describe()["digest"]

    def count(self, config: BenchConfig) -> int:
        """As many as `bench` would run."""
        count = config.num_requests or default_count(config, self._target)
        return min(count, self.most or count)

    def for_run(self, config: BenchConfig, run: int) -> Workload:
        """Run 0 is the search's."""
        config = config.model_copy(update={"seed": config.seed + run})
        if not config.dataset:
            return make_workload(config, self._target)
        count, pool = self.count(config), self._pool
        half = slice(min(run, 1), 2 * count, 2)
        return replace(
            pool,
            prompts=pool.prompts[half],
            output_lengths=pool.output_lengths[half],
            config=config,
            arrivals=arrival_times(config, count),
        )
