"""`llmctl run --output`."""

import functools
from pathlib import Path

from llmctl.api.batch_run import Job, RunParts, run_batch, run_here
from llmctl.api.prompt_run import RunSettings
from llmctl.api.selection import meet_ranks
from llmctl.cli.run_output import json_line
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.files import expand_path
from llmctl.serve.replicas.batch import run_on_replicas
from llmctl.serve.replicas.cluster import require_ray


def write_results(
    file: Path,
    folder: Path,
    replicas: int | None,
    settings: RunSettings,
    recipe: Recipe,
    opened: Engine | None,
) -> None:
    run: RunParts = run_here
    if replicas:
        require_ray()
        run = functools.partial(run_on_replicas, count=replicas)
    else:
        meet_ranks(recipe, opened)
    run_batch(file, Job(expand_path(folder).absolute(), settings, recipe, opened, json_line), run)
