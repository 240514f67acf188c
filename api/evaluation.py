"""What `llmctl eval` does. Its arguments and its data are checked before torch is imported."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmctl.api import pipeline
from llmctl.api.selection import Selection, refuse_empty
from llmctl.api.sweeps import swept_recipes
from llmctl.bench.evaluation import Task, run_task
from llmctl.bench.gates import SCORES, Gate, eval_metrics
from llmctl.bench.harness import HarnessTasks
from llmctl.bench.report import Report
from llmctl.bench.sweep import conclude, label, parse_sweeps
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import expand_path

logger = logging.getLogger(__name__)

DEFAULT_DATASET = "cnn_dailymail"
DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class HarnessOptions:
    """`--lm-eval`, and the flags that go with it."""

    lm_eval: str | None = None
    include_path: Path | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False


def evaluate(
    selection: Selection,
    task: str | None = None,
    dataset: str | None = None,
    *,
    samples: int | None = None,
    max_length: int | None = None,
    reference: str | None = None,
    harness: HarnessOptions = HarnessOptions(),
    sweeps: Sequence[str] = (),
    require: Sequence[str] = (),
) -> Report:
    """The report, with its gates checked but not enforced."""
    refuse_empty(task=task, dataset=dataset, reference=reference)
    own = {"task": task, "dataset": dataset, "max_length": max_length, "reference": reference}
    unused = vars(harness) if harness.lm_eval is None else own
    if stray := next(
        (name for name, value in unused.items() if value is not None and value is not False), None
    ):
        fault = "needs --lm-eval" if harness.lm_eval is None else "does not apply to --lm-eval's tasks"
        raise InputError(f"--{stray.replace('_', '-')} {fault}")
    settings = parse_sweeps(sweeps)
    if key := next((key for key in settings[0] if key.startswith("bench.")), None):
        raise InputError(
            f"--sweep {key.removeprefix('bench.')}: `eval` varies the recipe or one of its dotted keys, "
            "such as quantization.algo, and no workload"
        )
    data: Task | HarnessTasks
    if harness.lm_eval is None:
        task = _checked_task(task or "perplexity", dataset, max_length, reference)
        gates = [Gate.parse(text, eval_metrics(task), [f"--task {task}"]) for text in require]
        recipes, opened = swept_recipes(selection, {}, settings)
        data = Task.read(task, dataset or DEFAULT_DATASET, samples, max_length or DEFAULT_LENGTH)
    else:
        recipes, opened = swept_recipes(selection, {}, settings)
        folder = harness.include_path and expand_path(harness.include_path)
        data = HarnessTasks.read(
            harness.lm_eval, folder, samples, harness.num_fewshot, chat=harness.apply_chat_template
        )
        gates = [Gate.parse(text, data.metrics) for text in require]
    runs = []
    for recipe, setting in zip(recipes, settings, strict=True):
        if setting:
            logger.info("Setting: %s", label(setting))
        report = run_task(data, pipeline.engine_for(recipe, opened), recipe, reference)
        runs.append({**report, "setting": setting} if setting else report)
        gc.collect()  # The next engine needs this one's memory.
    return conclude(runs, gates)


def _checked_task(task: str, dataset: str | None, max_length: int | None, reference: str | None) -> str:
    if (task := task.lower()) not in SCORES:
        raise InputError(f"--task {task}: expected one of {', '.join(SCORES)}")
    if reference and task != "agreement":
        raise InputError("--reference belongs to --task agreement")
    if max_length and task == "rouge":
        raise InputError("--max-length does not apply to ROUGE, which takes 924 tokens in and 100 out")
    for source in filter(None, (dataset, reference)):
        expand_path(source)
    return task
