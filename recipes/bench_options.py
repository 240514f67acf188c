"""A recipe's `bench` section."""

from pydantic import PositiveInt

from llmctl.recipes.section import Section


class BenchConfig(Section):
    """The workload that `bench` runs where its flags say nothing else."""

    isl: PositiveInt = 128
    """Input tokens a request."""
    osl: PositiveInt = 128
    """Output tokens a request."""
    num_requests: PositiveInt | None = None
    """How many requests. Default: enough to fill the batch on a GPU, and a few on a CPU."""
