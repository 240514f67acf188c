"""Running tasks of lm-evaluation-harness on an executor. The harness is an optional dependency."""

import difflib
import logging
import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from llmctl.bench.gates import Metrics
from llmctl.bench.report import Report
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host.machine import version_of

if TYPE_CHECKING:
    from llmctl.runtime.executor.inproc_client import InprocClient

logger = logging.getLogger(__name__)

SEED = 1234
"""The harness's own default, so that both choose the same examples."""
BOOTSTRAP_ITERATIONS = 10_000
RESERVED = ("model", "weights", "device", "recipe", "task", "samples", "tokens", "workload", "gates", "runs")
"""Fields of a report, beside which a task's scores stand under its name."""


class Score(NamedTuple):
    task: str
    metric: str
    filter: str
    higher_is_better: bool


@dataclass(frozen=True)
class HarnessTasks:
    names: Sequence[str]
    loaded: Any
    scores: dict[str, Score]
    """By llmctl's names: `TASK.METRIC`, and for any filter but a task's first, `TASK.FILTER.METRIC`."""
    samples: int | None
    num_fewshot: int | None
    chat: bool
    name: str = "lm-eval"

    @classmethod
    def read(
        cls, listed: str, folder: Path | None, samples: int | None, num_fewshot: int | None, *, chat: bool
    ) -> "HarnessTasks":
        """Find the tasks and read their data, which needs no engine."""
        names = list(dict.fromkeys(name.strip() for name in listed.split(",")))
        if not all(names):
            raise InputError(f"--lm-eval {listed!r}: expected the names of tasks, such as mmlu,gsm8k")
        if folder and not folder.is_dir():
            raise InputError(
                f"--include-path {folder} is not a folder; name one that holds tasks' YAML files"
            )
        if not version_of("lm_eval"):
            raise InputError(
                "--lm-eval needs llmctl's lm-eval extra; run `pip install 'lm-eval>=0.4.13,<0.5'`"
            )
        with _harness(f"--lm-eval {listed}"):
            loaded = _manager(names, folder).load(names)
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise InputError(
                    f"the task {name} runs the model's code or needs images, which `eval` does not do; "
                    "point lm-eval itself at `llmctl serve`"
                )
            if name in RESERVED:
                raise InputError(
                    f"a report has its own field {name!r}, so no task can have that name; rename it"
                )
            own = task.get_config("num_fewshot")
            if num_fewshot and own == 0:  # The harness's own rule.
                logger.warning("--num-fewshot has no effect on %s, which is defined with no examples", name)
            else:
                task.set_config(key="num_fewshot", value=(own or 0) if num_fewshot is None else num_fewshot)
        return cls(names, loaded, dict(_scores(loaded)), samples, num_fewshot, chat)

    @property
    def dataset(self) -> str:
        return ", ".join(self.names)

    @property
    def metrics(self) -> Metrics:
        scores = (name + suffix for name in self.scores for suffix in ("", "_stderr"))
        return dict.fromkeys((*scores, "samples", "tokens", "cache_hit_rate"))

    def run(self, executor: "InprocClient") -> Report:
        """The scores, nested under their tasks' names, and what they were measured on."""
        from lm_eval import evaluate

        from llmctl.bench.harness_model import EngineLM

        model = EngineLM(executor)
        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(seed=SEED)
        with _harness("lm-eval"):
            outcome = evaluate(
                model,
                self.loaded,
                limit=self.samples,
                bootstrap_iters=BOOTSTRAP_ITERATIONS,
                log_samples=False,
                apply_chat_template=self.chat,
                fewshot_as_multiturn=self.chat,
            )
        if model.num_cut:
            logger.warning("%d prompts lost their start, to fit the engine's max_seq_len", model.num_cut)
        report: Report = {}
        directions = {}
        for name, score in self.scores.items():
            found = outcome["results"].get(score.task, {})
            if f"{score.metric},{score.filter}" in found:
                directions[name] = score.higher_is_better
                for suffix in ("", "_stderr"):
                    value = _number(found.get(f"{score.metric}{suffix},{score.filter}"))
                    report.setdefault(score.task, {})[name.removeprefix(f"{score.task}.") + suffix] = value
        return {
            **report,
            "lm_eval": {"version": version_of("lm_eval"), "higher_is_better": directions},
            "samples": sum(count["effective"] for count in outcome["n-samples"].values()),
            "tokens": model.num_tokens,
            "cache_hit_rate": model.num_cached / model.num_tokens,
            "workload": {
                "num_fewshot": self.num_fewshot,
                "chat": self.chat,
                "digest": model.digest.hexdigest()[:16],
            },
        }


@contextmanager
def _harness(what: str) -> Iterator[None]:
    """Tasks shuffle with the global generators, print to stdout, and raise whatever their data does."""
    random.seed(0)
    np.random.seed(SEED)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (LlmctlError, RuntimeError):
        raise
    except Exception as error:
        raise InputError(
            f"{what}: {type(error).__name__}: {error}; check the task's definition, and that its data can "
            "be reached"
        ) from error


def _manager(names: Sequence[str], folder: Path | None) -> Any:
    """Indexing the harness's own tasks takes many seconds, so it is left out if none of them is needed."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            close = difflib.get_close_matches(name, manager.all_tasks, n=3)
            remedy = f"did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them"
            raise InputError(f"--lm-eval: there is no task {name!r}; {remedy}")
    return manager


def _scores(loaded: Any) -> Iterator[tuple[str, Score]]:
    """A group has those of its tasks' scores that it aggregates. Groups come first."""
    owners = [
        (name, task, {each.metric for each in group.aggregate_metric_list or ()})
        for name, group in loaded["groups"].items()
        for task in group.get_all_tasks()
    ]
    owners += [(name, task, set(task.higher_is_better())) for name, task in loaded["tasks"].items()]
    for owner, task, wanted in owners:
        filters = [each["name"] for each in task.get_config("filter_list") or ()] or ["none"]
        for metric, higher in task.higher_is_better().items():
            for each in filters if metric in wanted else ():
                name = f"{owner}.{metric}" if each == filters[0] else f"{owner}.{each}.{metric}"
                yield name, Score(owner, metric, each, bool(higher))


def _number(value: Any) -> float | None:
    """The harness writes `N/A` for a standard error that it lacks."""
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None
