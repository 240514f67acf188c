"""The search: try the most promising setting until none is worth its time, then check the leader afresh."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from llmctl.api.tuning import axes as keys
from llmctl.api.tuning.budget import Budget
from llmctl.api.tuning.goal import Goal, Values, meets
from llmctl.api.tuning.lab import Lab, MeasurementError, OutOfTimeError
from llmctl.api.tuning.outlook import Candidate, Outlook
from llmctl.api.tuning.record import LEAST_TIE, Precision, Record, Trial
from llmctl.api.tuning.rescue import keeping, layers_to_keep
from llmctl.api.tuning.space import Space, label
from llmctl.api.tuning.texts import Texts
from llmctl.bench.cells import figure

logger = logging.getLogger(__name__)

MOST_TRIALS = 200
MOST_FINALISTS = 4
"""That are confirmed in all, and that are checked once the budget is spent."""


@dataclass
class Search:
    space: Space
    goal: Goal
    record: Record
    lab: Lab
    texts: tuple[Texts, Texts] | None
    """Those to search on, and those that only finalists see. None if accuracy is not measured."""
    budget: Budget
    journal: Path
    out_of_time: bool = False
    """Whether the budget left a promising setting untried."""

    def __post_init__(self) -> None:
        self.outlook = Outlook(self.space, self.goal, self.record)

    def run(self) -> Trial | None:
        """The winner, if any setting has met the limits both in the search and afterwards."""
        late_checks = 0
        while True:
            self._explore()
            passing = self.record.passing(self.goal)
            leader, confirmed = self.leader(passing), [trial for trial in passing if trial.confirmed]
            if leader is None or leader.confirmed:
                return leader
            late = self.budget.left < float(self.budget.to_check(self._run_seconds(leader)))
            late_checks += late
            if (late and confirmed) or max(len(confirmed), late_checks - 1) >= MOST_FINALISTS:
                return self.leader(confirmed)
            self._check(leader)

    def leader(self, ranked: Sequence[Trial]) -> Trial | None:
        """Among ties the most accurate precision wins, and then the plainest and lightest setting."""

        def within(share: float, trials: Sequence[Trial]) -> list[Trial]:
            scores = [self.goal.score(self.record.values(trial)) for trial in trials]
            return [trial for trial, score in zip(trials, scores, strict=True) if score >= scores[0] - share]

        def loss(trial: Trial) -> float:
            accuracy = self.record.precisions[trial.precision].accuracy
            return accuracy.get("kl_divergence", accuracy.get("perplexity", math.inf))

        def plainness(trial: Trial) -> tuple[bool, int, int]:
            load = trial.setting.get(keys.CONCURRENCY) or 0
            return not trial.confirmed, len(self.space.changes(trial.setting)), load

        if not ranked:
            return None
        ties = within(self.record.tie(self.goal), ranked)
        least = min(map(loss, ties))
        return min(within(LEAST_TIE, [trial for trial in ties if loss(trial) == least]), key=plainness)

    def _explore(self) -> None:
        while True:
            self.lab.deadline = self.budget.seconds - self._reserve()
            missing = (each for each in self.record.precisions.values() if not each.is_accurate(self.goal))
            precision = next((each for each in missing if each.rescue is None), None)
            if precision and self.lab.clock() < self.lab.deadline:
                self._rescue(precision)
            elif candidate := self._next():
                self._try(candidate)
            else:
                return

    def _run_seconds(self, trial: Trial) -> float:
        return trial.runs[0]["duration_s"] * self.space.base.bench.repeat

    def _reserve(self) -> float:
        """The time to check the leader, and another if it is so near a limit that it may fail."""
        leader = self.leader(passing := self.record.passing(self.goal))
        if leader is None or leader.confirmed:
            return 0.0
        runs = [self._run_seconds(leader)]
        if self.record.is_near_a_limit(leader, self.goal):
            runs.append(max(map(self._run_seconds, passing[:MOST_FINALISTS])))
        return float(sum(map(self.budget.to_check, runs)))

    def _next(self) -> Candidate | None:
        """The one that is expected to gain most for its time, of those that leave time to check them."""
        (gain, seconds, _), left = self.outlook.prospects(), self.budget.left
        self.out_of_time = False
        if not gain.any() or len(self.record.trials) >= MOST_TRIALS:
            return None
        cost = self.budget.to_try(self.outlook.candidates, seconds)
        fits = cost + np.maximum(self.budget.to_check(seconds), self._reserve()) <= left
        if not self.record.measured:  # Its time is only a guess, so the first trial is a short one.
            fits = (seconds <= max(self.budget.seconds / 20, seconds[gain > 0].min())) & (left > 0)
        elif not self.record.passing(self.goal) and not (gain * fits).any():
            fits = cost <= left
        worth = gain * fits / (cost + abs(left) / 10)
        self.out_of_time = not worth.any()
        return None if self.out_of_time else self.outlook.candidates[int(worth.argmax())]

    def _try(self, candidate: Candidate) -> None:
        """A precision that turns out to miss an accuracy limit still gets this trial, for the report."""
        precision, trial = candidate.precision, Trial(candidate.precision.name, candidate.setting)
        if precision.setup_seconds is None:
            with self._step(precision.name, precision, "dropped", "failed: "):
                self._set_up(precision)
            if precision.setup_seconds is None:
                return
        name = f"Trial {len(self.record.trials) + 1}: {self._name(trial)}"
        with self._step(name, trial, "error"):
            recipe = self.space.recipe(precision, trial.setting)
            self.record.subject, run = self.lab.speed(recipe, self.space.requests.for_run(recipe.bench, 0))
            trial.runs.append(run)
            self._log(name, run)
        if trial.runs or trial.error:
            self.record.trials.append(trial)
            self.record.save(self.journal)

    def _set_up(self, precision: Precision) -> None:
        recipe, started = self.space.recipe(precision), self.lab.clock()
        logger.info("Building %s", precision.name)
        self.lab.build(recipe)
        built = self.lab.clock()
        try:
            if self.texts:
                precision.accuracy = self.lab.accuracy(recipe, self.texts[0], ())
                self.record.accuracy_seconds = self.lab.clock() - built
                self._log(precision.name, precision.accuracy)
        except MeasurementError as error:  # Such as when the unquantized model does not fit beside it.
            if self.goal.accuracy_metrics:
                raise
            logger.warning("%s goes on without its accuracy: %s", precision.name, error)
        precision.setup_seconds = self.lab.clock() - started

    def _rescue(self, precision: Precision) -> None:
        recipe = self.space.recipe(precision)
        if not (recipe.quantization and self.texts and self.space.can_keep_layers(precision)):
            precision.rescue = ""
            return
        logger.info("%s: looking for the layers that cost most", precision.name)
        with self._step(precision.name, precision, "rescue", "its layers were not measured: "):
            precision.layer_costs = precision.layer_costs or self.lab.layer_costs(recipe, self.texts[0])
            layers = layers_to_keep(precision, self.goal, partial(self.lab.accuracy, recipe, self.texts[0]))
            precision.rescue = "even half of its layers in 16 bits would not mend it"
            if layers:
                precision.rescue = f"these layers in 16 bits should mend it: {', '.join(map(str, layers))}"
                saved = keeping(precision, layers, recipe.quantization.exclude_modules)
                self.space.check(saved)
                self.record.precisions[saved.name] = saved
                self.outlook = Outlook(self.space, self.goal, self.record)
            logger.info("%s: %s", precision.name, precision.rescue)

    def _check(self, trial: Trial) -> None:
        """On the very recipe that would be written. It ends with the first run that misses a limit."""
        precision, name = self.record.precisions[trial.precision], f"Checking {self._name(trial)}"
        recipe = self.space.final_recipe(precision, trial.setting)
        self.lab.deadline = math.inf
        with self._step(name, trial, "error"):
            if self.texts and precision.accuracy and (not precision.held_out or recipe.backend != "torch"):
                precision.held_out = self.lab.accuracy(recipe, self.texts[1], ())
                self._log(f"{name} on other texts", precision.held_out)
            if not precision.is_accurate(self.goal):
                return
            for _ in range(self.budget.repeats(self._run_seconds(trial))):
                _, run = self.lab.speed(recipe, self.space.requests.for_run(recipe.bench, len(trial.runs)))
                trial.runs.append(run)
                self._log(f"{name} on other requests", run)
                if not meets(self.goal.speed_gates, run):
                    return
            trial.confirmed = True

    @contextmanager
    def _step(self, name: str, subject: Precision | Trial, field: str, prefix: str = "") -> Iterator[None]:
        """Around a measurement. If it fails, the subject's `field` says why, and the search goes on."""
        try:
            yield
        except OutOfTimeError:
            logger.warning("%s was stopped, to keep to the budget", name)
            self.budget.seconds = min(self.budget.seconds, self.lab.clock())
        except MeasurementError as error:
            logger.warning("%s failed: %s", name, error)
            setattr(subject, field, f"{prefix}{error}")
        self.record.save(self.journal)

    def _name(self, trial: Trial) -> str:
        return f"{trial.precision}; {label(self.space.changes(trial.setting))}".removesuffix("; ")

    def _log(self, name: str, values: Values) -> None:
        gates = [gate for gate in self.goal.gates if gate.metric in values]
        usual = "output_tokens_per_s", "perplexity_ratio" if "perplexity_ratio" in values else "perplexity"
        named = dict.fromkeys((self.goal.metric, *(gate.metric for gate in gates), *usual))
        figures = ", ".join(f"{each} {figure(each, values[each])}" for each in named if each in values)
        logger.info("%s: %s%s", name, figures, "" if meets(gates, values) else " (misses)")
