"""What every untried setting is expected to do, and so which one to try next."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llmctl.api.tuning import axes as keys
from llmctl.api.tuning.forecast import THROUGHPUTS, Forecast, Ideal, Load
from llmctl.api.tuning.goal import ACCURACY, TINY, Goal, direction
from llmctl.api.tuning.predictor import Predictor, below, expected_excess
from llmctl.api.tuning.record import Precision, Record, Setting, Trial
from llmctl.api.tuning.space import Space
from llmctl.bench.ceiling import ModelCost

LEAST_GAIN = 0.05
"""A trial is worth its time if it is expected to gain this share of what counts as a tie."""
LEAST_CHANCE = 0.02
USUAL_NOISE = {True: 0.01, False: 0.05}
"""Of one run on a GPU and on a CPU, until it has been measured."""
FAILURES_TO_GIVE_UP = {"precision": 4, keys.BACKEND: 2, keys.SPECULATION: 2}
"""A value of these is left alone once so many trials of it have failed, and none has run."""


class Candidate(NamedTuple):
    precision: Precision
    setting: Setting
    ideal: Ideal


class Prospects(NamedTuple):
    """An entry for each candidate."""

    gain: np.ndarray
    """0 for those that are not worth a trial."""
    seconds: np.ndarray
    """Of one run, on the long side."""
    hopeless: np.ndarray
    """Whether even its ceiling misses a limit, or loses to the best trial."""


class Outlook:
    """It is made anew when a precision is added."""

    def __init__(self, space: Space, goal: Goal, record: Record) -> None:
        self._space, self._goal, self._record = space, goal, record
        tried = {trial.precision for trial in record.trials}
        usable = [each for each in record.precisions.values() if not each.dropped or each.name in tried]
        self.candidates = [each for precision in usable for each in self._candidates(precision)]
        self._index = {
            (each.precision.name, repr(each.setting)): at for at, each in enumerate(self.candidates)
        }
        self._names = np.array([each.precision.name for each in self.candidates])
        named = (goal.metric, "duration_s", *(gate.metric for gate in goal.speed_gates))
        self._metrics = list(dict.fromkeys(named))
        self._ideal, self._bounds = (
            np.log(
                [
                    [_look_up(each.ideal[part], name, missing) for name in self._metrics]
                    for each in self.candidates
                ]
            )
            for part, missing in enumerate((1.0, math.nan))
        )
        self._drafts = np.array([self._speculates(each.setting) for each in self.candidates])
        own = space.axes.split()[0]
        self._settings = [
            {"precision": precision.name, **{key: precision.setting[key] for key in own}, **setting}
            for precision, setting, _ in self.candidates
        ]
        step_times = np.array([each.ideal.expected["tpot_ms"] for each in self.candidates])
        self._predictor = Predictor(self._settings, step_times)
        # These seldom gain much. Changed together with everything else, they would only blur the picture.
        minor = {keys.CAPACITY, keys.CHUNKING, keys.BATCH}
        self._priors = np.array(
            [0.5 if minor & space.changes(each.setting).keys() else 1.0 for each in self.candidates]
        )

    def of_precision(self, name: str) -> np.ndarray:
        return self._names == name

    def prospects(self) -> Prospects:
        goal, record = self._goal, self._record
        noise = max(record.noise("duration_s") or USUAL_NOISE[self._space.card.is_gpu], USUAL_NOISE[True])
        mean, deviation, bounds = self._predict(noise)
        chance, shortfall, hopeless = np.ones(len(mean)), np.zeros(len(mean)), np.zeros(len(mean), bool)
        for gate in map(record.tightened, goal.speed_gates):
            column, sign = self._metrics.index(gate.metric), direction(gate)
            limit = math.log(max(gate.limit, TINY))
            room = sign * (mean[:, column] - limit) if sign else -abs(mean[:, column] - limit)
            chance *= below(room / deviation[:, column])
            shortfall += np.maximum(-room - deviation[:, column], 0)
            if sign == _better(gate.metric):
                hopeless |= sign * (bounds[:, column] - limit) < 0

        passing, score, weight = record.passing(goal), goal.sign * mean[:, 0], self._weights()
        if goal.metric in ACCURACY:  # It is the precision's, and the best so far until it has been measured.
            score = np.array([goal.score(each.precision.accuracy) for each in self.candidates])
            score[score == -math.inf] = max(score.max(), -1e9) + 1
        if passing:
            best = goal.score(record.values(passing[0]))
            if goal.sign == _better(goal.metric):
                hopeless |= goal.sign * bounds[:, 0] < best
            lead = (score > best) & ~self.of_precision(passing[0].precision)
            excess = lead if goal.metric in ACCURACY else expected_excess(score - best, deviation[:, 0])
            gain = weight * ~hopeless * chance * excess
            gain[gain < LEAST_GAIN * max(record.tie(goal), noise)] = 0
        elif (hopeful := weight * ~hopeless * (chance > LEAST_CHANCE)).any():
            gain = hopeful * chance**2 * np.exp(np.clip(score - score[hopeful > 0].max(), -20, 0))
        else:  # Look for the nearest.
            least = min((record.miss(trial, goal) for trial in record.measured), default=math.inf)
            gain = weight * (shortfall < least - 5 * noise) / (shortfall + noise) ** 2
        seconds = np.exp(mean + deviation)[:, self._metrics.index("duration_s")]
        return Prospects(gain, seconds * self._space.base.bench.repeat, hopeless)

    def _at(self, trial: Trial) -> int:
        return self._index[trial.precision, repr(trial.setting)]

    def _predict(self, noise: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the deviation and the bound of each metric's logarithm, with a row for each candidate."""
        known = list(map(self._at, self._record.measured))
        values = [trial.values for trial in self._record.measured]
        seen = np.array([[each.get(name) or math.nan for name in self._metrics] for each in values], float)
        seen = np.log(seen).reshape(len(known), len(self._metrics))
        # A metric of zero counts as somewhat below all others, so that it does not drown their differences.
        residuals = seen - self._ideal[known]
        residuals = np.where(np.isnan(seen), np.nan_to_num(residuals).min(axis=0, initial=0) - 1, residuals)
        mean, deviation = self._predictor.predict(known, residuals, noise)
        return mean + self._ideal, deviation, self._stretched_bounds(known, seen)

    def _stretched_bounds(self, known: list[int], seen: np.ndarray) -> np.ndarray:
        """Moved by as much as any trial has beaten its own, as a data set's shared prefixes let it."""
        signs = np.array([_better(name) for name in self._metrics])
        bounds = np.where(self._drafts[:, None], math.nan, self._bounds)
        beaten = np.nan_to_num(signs * (seen - bounds[known]))
        return bounds + signs * beaten.max(axis=0, initial=0)

    def _weights(self) -> np.ndarray:
        """0 for a candidate that is ruled out, and less than 1 where there is a reason to doubt it."""
        record, weight = self._record, self._priors.copy()
        missed = sum(not each.is_accurate(self._goal) for each in record.precisions.values())
        for name, precision in record.precisions.items():
            if precision.dropped or not precision.is_accurate(self._goal):
                weight[self.of_precision(name)] = 0
            elif precision.is_quantized and not (precision.accuracy or precision.kept_layers):
                weight[self.of_precision(name)] *= 0.5**missed
        loads = np.array([each.get(keys.CONCURRENCY) or each.get(keys.BATCH) or 0 for each in self._settings])
        proven = max((loads[self._at(trial)] for trial in record.measured), default=0)
        for trial in record.trials:
            weight[at := self._at(trial)] = 0
            if trial.error:
                weight *= 1 - np.exp(-(self._predictor.doublings_from(at) ** 2))
                weight[self._predictor.at_least(at)] = 0
                weight[(loads >= loads[at]) & (loads[at] > proven)] *= 0.05  # The load may be the cause.
        for key, enough in FAILURES_TO_GIVE_UP.items():
            values = np.array([repr(each.get(key)) for each in self._settings])
            for value in {values[self._at(trial)] for trial in record.trials if trial.error}:
                errors = [trial.error for trial in record.trials if values[self._at(trial)] == value]
                if all(errors) and len(errors) >= enough and (key == "precision" or value != values[0]):
                    weight[values == value] = 0
        return weight

    def _speculates(self, setting: Setting) -> bool:
        own = [value for key, value in setting.items() if key.startswith(keys.SPECULATION)]
        return bool(own[0] if own else self._space.base.runtime.speculative_config)

    def _candidates(self, precision: Precision) -> list[Candidate]:
        space, sizing = self._space, self._space.sizing(precision)
        assert space.card.rates
        # A CPU only simulates low precision.
        stored = sizing.precision if space.card.is_gpu else replace(sizing.precision, storage=None)
        rates = space.card.rates.times(sizing.recipe.build.tensor_parallel_size if space.card.is_gpu else 1)
        forecast = Forecast(ModelCost(sizing.whole.config, stored), rates, space.requests.shape)
        held, bench, candidates = sizing.max_sequences(space.length), space.base.bench, []
        # On a CPU, a resumed search may have other memory free, and so other settings than its trials had.
        tried = (trial.setting for trial in self._record.trials if trial.precision == precision.name)
        for setting in {repr(each): each for each in (*space.settings(precision), *tried)}.values():
            concurrency = setting.get(keys.CONCURRENCY, bench.concurrency)
            rate = setting.get(keys.RATE, bench.request_rate)
            load = Load(
                space.requests.count(
                    bench.model_copy(update={"concurrency": concurrency, "request_rate": rate})
                ),
                concurrency,
                rate,
                min(setting.get(keys.BATCH) or sizing.limits.max_batch_size, held),
                setting.get(keys.TOKENS) or sizing.limits.max_num_tokens,
            )
            candidates.append(Candidate(precision, setting, forecast.of(load)))
        return candidates


def _look_up(metrics: dict[str, float], name: str, missing: float) -> float:
    return metrics.get(name) or metrics.get(name.partition(".")[0], missing)


def _better(metric: str) -> int:
    """1 if a bound on it is from above."""
    return 1 if metric in THROUGHPUTS else -1
