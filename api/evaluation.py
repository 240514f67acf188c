"""What `llmctl eval` does. Its arguments and its data are checked before torch is imported."""

from collections.abc import Sequence

from llmctl.api import pipeline
from llmctl.api.selection import Selection, meet_ranks, refuse_empty
from llmctl.bench.evaluation import Task, run_task
from llmctl.bench.gates import SCORES, Gate, eval_metrics
from llmctl.bench.report import Report
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import expand_path

DEFAULT_LENGTH = 512


def evaluate(
    selection: Selection,
    task: str,
    dataset: str,
    *,
    samples: int | None = None,
    max_length: int | None = None,
    reference: str | None = None,
    require: Sequence[str] = (),
) -> Report:
    """The report, with its gates checked but not enforced."""
    task = task.lower()
    if task not in SCORES:
        raise InputError(f"--task {task}: expected one of {', '.join(SCORES)}")
    refuse_empty(dataset=dataset, reference=reference)
    if reference and task != "agreement":
        raise InputError("--reference belongs to --task agreement")
    if max_length and task == "rouge":
        raise InputError("--max-length does not apply to ROUGE, which takes 924 tokens in and 100 out")
    for source in filter(None, (dataset, reference)):
        expand_path(source)
    gates = [Gate.parse(text, eval_metrics(task), [f"--task {task}"]) for text in require]
    recipe, opened = selection.load()
    meet_ranks(recipe, opened)
    data = Task.read(task, dataset, samples, max_length or DEFAULT_LENGTH)
    report = run_task(data, pipeline.engine_for(recipe, opened), recipe, reference)
    return {**report, "gates": [gate.check(report) for gate in gates]}
