"""What `llmctl tune` does. Its arguments and its data are checked before anything is measured."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmctl import __version__, quant
from llmctl.api.arguments import expecting_adapters
from llmctl.api.benchmark import check_workloads, goodput_limits
from llmctl.api.selection import Selection, refuse_empty
from llmctl.api.sweeps import swept_recipes
from llmctl.api.tuning.axes import Axes
from llmctl.api.tuning.budget import Budget
from llmctl.api.tuning.goal import Goal
from llmctl.api.tuning.lab import Lab
from llmctl.api.tuning.record import Record
from llmctl.api.tuning.requests import Requests
from llmctl.api.tuning.search import Search
from llmctl.api.tuning.space import Space
from llmctl.api.tuning.texts import AccuracyOptions
from llmctl.api.tuning.verdict import recipe_text, report_of
from llmctl.bench.cards import Card, this_card
from llmctl.bench.cells import SIMULATED
from llmctl.bench.report import Report, require_writable, write_whole
from llmctl.bench.workload import Target
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host import store
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.host.progress import progress
from llmctl.runtime.parallel.torchrun import World
from llmctl.runtime.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

DEFAULT_BUDGET = 600.0
BETWEEN_TOKENS = ("tpot_ms", "itl_ms", "accepted_tokens_per_step")


@dataclass(frozen=True)
class SearchOptions:
    """Written as their flags are."""

    require: Sequence[str] | None = None
    maximize: str | None = None
    minimize: str | None = None
    budget: float = DEFAULT_BUDGET
    sweep: Sequence[str] | None = None
    goodput: Sequence[str] | None = None


def tune(
    selection: Selection,
    workload: Mapping[str, Any],
    options: SearchOptions,
    accuracy: AccuracyOptions,
    output: Path,
    *,
    make_lab: Callable[[], Lab] = Lab,
    card: Card | None = None,
) -> Report:
    """Write the winner's recipe, if there is one, and return the report. Its gates are not enforced.

    `make_lab` and `card` stand for the machine, so that a model of one can take its place.
    """
    if not 0 < options.budget < math.inf:
        raise InputError(f"--budget must be a positive number of seconds, not {options.budget:g}")
    if World.find():
        raise InputError("`tune` starts its own processes on one machine; run it without torchrun")
    refuse_empty(**{"eval-dataset": accuracy.eval_dataset, "reference": accuracy.reference})
    if (output := expand_path(output)).suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--output {output}: the tuned recipe's name must end in .yaml")
    require_writable(output)
    recipe, pinned = _base(selection, {**workload, **goodput_limits(options.goodput or ())})
    has_goodput = bool(recipe.bench.goodput.model_dump(exclude_none=True))
    goal = Goal.parse(options.require or (), options.maximize, options.minimize, has_goodput)
    card = card or this_card()
    source = _source(recipe, selection)
    quantized = (source.algo, source.kv_cache) != ("none", "none")
    texts = accuracy.read(recipe, goal, quantized=quantized, on_gpu=card.is_gpu)
    axes = Axes.of(recipe, source, options.sweep or (), pinned, on_gpu=card.is_gpu)
    tokenizer = load_tokenizer(source.folder, recipe.trust_remote_code) if recipe.bench.dataset else None
    limits = Limits.resolve(source.config, recipe.build, recipe.runtime)
    requests = Requests(recipe.bench, Target(source.config.vocab_size, limits, tokenizer, card.is_gpu))
    named = goal.metric, *(gate.metric for gate in goal.gates)
    if requests.shape.output_tokens == 1 and (
        gaps := [name for name in named if name.startswith(BETWEEN_TOKENS)]
    ):
        raise InputError(f"{gaps[0]} needs requests with two output tokens or more; raise --osl")
    space = Space(recipe, source, card, axes, requests)
    fresh = Record(space.precisions())
    _require_any(fresh)
    if isinstance(texts, str):
        axes.skipped["accuracy"] = texts
    _warn(space, goal, fresh)

    journal = _journal(space, goal, texts)
    with closing(make_lab()) as lab, progress("Seconds of the budget", math.ceil(options.budget)) as advance:
        lab.on_waiting = _ticker(lab, options.budget, advance)
        if card.rates is None:
            space.card = replace(
                card, rates=lab.rates(space.sizing(next(iter(fresh.precisions.values()))).dtype)
            )
        record = Record.load(journal) or fresh
        budget = Budget(
            options.budget, lab, record, calibrates=recipe.weights == "pretrained" and not quantized
        )
        search = Search(space, goal, record, lab, None if isinstance(texts, str) else texts, budget, journal)
        winner = search.run()
        if not record.measured and search.out_of_time:
            raise LlmctlError(
                f"the budget of {options.budget:g} s ended before any trial did; run the command again with "
                "a larger --budget, and it goes on from here"
            )
        report = report_of(search, winner, options.budget) if record.measured else None
    with suppress(OSError):  # A later search must measure for itself.
        journal.unlink()
    if report is None:
        reasons = [f"{each.name} {each.dropped}" for each in record.precisions.values() if each.dropped]
        reasons += dict.fromkeys(filter(None, (trial.error for trial in record.trials)))
        raise LlmctlError("no setting could be measured:" + "".join(f"\n  {reason}" for reason in reasons))
    if winner:
        text = recipe_text(Recipe.from_dict(report["recipe"]), report, output)
        write_whole(output, text.encode())
        logger.info("Wrote %s", output)
        report |= {"output": str(output), "recipe_text": text}
    return report


def _base(selection: Selection, workload: Mapping[str, Any]) -> tuple[Recipe, list[str]]:
    """The recipe to start from, and the keys that `--set` fixes."""
    if (selection.backend or "").lower() == "all":
        raise InputError(
            "--backend all: to try both where `tune` would not, use --sweep backend=torch,tensorrt"
        )
    values = {f"bench.{key}": value for key, value in workload.items() if value is not None}
    (recipe,), _ = swept_recipes(selection, values, [{}])
    check_workloads([recipe])
    pinned = [override.partition("=") for override in selection.overrides or ()]
    fixed = [key.strip() for key, _, text in pinned if not (key.startswith("bench.") and text == "null")]
    fixed += [
        *(key for key, value in values.items() if value != math.inf),
        *["backend"] * bool(selection.backend),
    ]
    return expecting_adapters(recipe, None) if recipe.bench.lora else recipe, fixed


def _source(recipe: Recipe, selection: Selection) -> Checkpoint:
    try:
        folder = hub.fetch_model(recipe.model, weights=False, trust_remote_code=recipe.trust_remote_code)
    except LlmctlError as error:
        if not selection.engine:
            raise
        raise type(error)(
            f"`tune` needs the model that this engine was built from ({error}); "
            "say where it is now with --set model=NAME_OR_DIR"
        ) from error
    return Checkpoint.open(folder)


def _require_any(record: Record) -> None:
    if all(precision.dropped for precision in record.precisions.values()):
        listed = "".join(f"\n  {each.name} {each.dropped}" for each in record.precisions.values())
        raise InputError(f"no precision can be tried here:{listed}")


def _warn(space: Space, goal: Goal, record: Record) -> None:
    usable = [each for each in record.precisions.values() if not each.dropped]
    for precision in record.precisions.values():
        if precision.dropped:
            logger.info("Leaving out %s, which %s", precision.name, precision.dropped)
    if space.is_simulated(usable):
        logger.warning("%s", SIMULATED)
    if len(usable) > 1 and not goal.accuracy_metrics and space.base.weights == "pretrained":
        logger.warning("No limit holds accuracy, so any loss may win; add --require 'perplexity_ratio<=1.02'")


def _journal(space: Space, goal: Goal, texts: object) -> Path:
    """Named by all that the measurements depend on. The budget is not, so a search can go on with another."""
    base = space.base
    folder = hub.fetch_model(
        base.model, weights=base.weights == "pretrained", trust_remote_code=base.trust_remote_code
    )
    inputs = [base.to_dict(), quant.checkpoint_key(base, folder), space.requests.digest, repr(texts)]
    key = [__version__, space.card.name, inputs, space.axes.values, repr(goal)]
    return store.home() / "tuning" / f"{store.value_digest(key)}.json"


def _ticker(lab: Lab, budget: float, advance: Callable[[int], None]) -> Callable[[], None]:
    shown = 0

    def tick() -> None:
        nonlocal shown
        now = math.floor(min(lab.clock(), budget))
        advance(now - shown)
        shown = now

    return tick
