"""The candidates of a search, and the recipe that each stands for."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmctl.api.planning import foreseen_checkpoint
from llmctl.api.tuning import axes as keys
from llmctl.api.tuning.axes import Axes
from llmctl.api.tuning.record import Precision, Setting
from llmctl.api.tuning.requests import Requests
from llmctl.bench.cards import Card
from llmctl.bench.sizing import Sizing
from llmctl.quant.settings import check_calibratable
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits

MOST_CANDIDATES = 100_000
_ONLY_FOR = {
    "group_size": (["int4_awq"], "auto"),
    "granularity": (["fp8"], "tensor"),
    "exclude_modules": (["fp8", "int4_awq"], []),
}
"""The keys of `quantization` that only some algos take, and their defaults."""


@dataclass
class Space:
    base: Recipe
    source: Checkpoint
    card: Card
    axes: Axes
    requests: Requests
    _sizings: dict[str, Sizing] = field(default_factory=dict)

    def precisions(self) -> dict[str, Precision]:
        """Every combination of their axes. Those that can't be made or don't fit are marked so."""
        if math.prod(map(len, self.axes.values.values())) > MOST_CANDIDATES:
            raise InputError(
                f"there are over {MOST_CANDIDATES:,} settings; --sweep fewer, or fix some with --set"
            )
        for key in self.axes.swept:  # A wrong value is the user's mistake, and no precision's.
            for value in self.axes.values[key]:
                if not key.startswith("quantization."):
                    recipe = load_recipe(self.base, values={key: value})
                    Limits.resolve(self.source.config, recipe.build, recipe.runtime)
        found = [Precision(self._name(setting), setting) for setting in _combinations(self.axes.split()[0])]
        for precision in found:
            self.recipe(precision)
            self.check(precision)
        return {precision.name: precision for precision in found}

    def check(self, precision: Precision) -> None:
        try:
            sizing = self.sizing(precision)
            precision.is_quantized = sizing.whole.algo != "none" or sizing.fp8_cache
            if (
                (wanted := sizing.recipe.quantization)
                and self.base.weights == "pretrained"
                and not self.source.storage
            ):
                check_calibratable(wanted, sizing.whole.config)
            if problem := sizing.problem(self.length):
                precision.dropped = f"can't run: {problem}"
        except InputError as error:
            precision.dropped = f"can't be made: {error}"

    @property
    def length(self) -> int:
        return self.requests.shape.input_tokens + self.requests.shape.output_tokens

    def can_keep_layers(self, precision: Precision) -> bool:
        """Whether its weights are quantized from a model that can lend it layers."""
        sizing = self.sizing(precision)
        return self.source.algo == "none" != sizing.whole.algo and not sizing.rank.shard

    def is_simulated(self, precisions: Iterable[Precision]) -> bool:
        return not self.card.is_gpu and any(each.is_quantized for each in precisions)

    def sizing(self, precision: Precision) -> Sizing:
        if precision.name not in self._sizings:
            recipe = self.recipe(precision)
            self._sizings[precision.name] = Sizing(
                foreseen_checkpoint(recipe, self.source.folder), recipe, self.card
            )
        return self._sizings[precision.name]

    def recipe(self, precision: Precision, setting: Mapping[str, Any] | None = None) -> Recipe:
        """Without a setting, it has the first of the back ends."""
        values = {
            keys.BACKEND: self.axes.values.get(keys.BACKEND, [self.base.backend])[0],
            **precision.setting,
        }
        if algo := self._algo(precision.setting):
            values[keys.ALGO] = algo
            values |= {
                f"quantization.{key}": default
                for key, (algos, default) in _ONLY_FOR.items()
                if str(algo).lower() not in algos
            }
        recipe = load_recipe(self.base, values={**values, **(setting or {})})
        if (wanted := recipe.quantization) and (wanted.algo, wanted.kv_cache) == ("none", "none"):
            recipe.quantization = None
        recipe.bench.num_requests = self.requests.count(recipe.bench)
        return recipe

    def final_recipe(self, precision: Precision, setting: Setting) -> Recipe:
        """A chosen concurrency becomes the batch limit, so that a server batches no more than that."""
        recipe = self.recipe(precision, setting)
        if setting.get(keys.CONCURRENCY) and keys.BATCH not in setting:
            most = recipe.runtime.max_batch_size or recipe.build.max_batch_size
            recipe.runtime.max_batch_size = min(setting[keys.CONCURRENCY], most)
        for key in ("max_batch_size", "max_num_tokens"):
            if getattr(recipe.runtime, key) == getattr(recipe.build, key):
                setattr(recipe.runtime, key, None)
        return recipe

    def settings(self, precision: Precision) -> Iterator[Setting]:
        """Its run-time settings, without those that would run the same steps as another."""
        sizing, run_time = self.sizing(precision), self.axes.split()[1]
        held, prompt = sizing.max_sequences(self.length), self.requests.shape.input_tokens
        for setting in _combinations(run_time):
            in_flight = setting.get(keys.CONCURRENCY) or self.base.bench.concurrency or math.inf
            running = min(in_flight, setting.get(keys.BATCH) or sizing.limits.max_batch_size)
            tokens = setting.get(keys.TOKENS) or sizing.limits.max_num_tokens
            pointless = {
                keys.CONCURRENCY: running > min(tokens, 2 * held, self.requests.most or running),
                keys.BATCH: running > tokens,
                keys.TOKENS: tokens > running * prompt,
                keys.CAPACITY: running < 0.9 * held,
                keys.CHUNKING: running == 1 or tokens > running * prompt,
            }
            if not any(
                pointless.get(key) and value != run_time[key][0] and key not in self.axes.swept
                for key, value in setting.items()
            ):
                yield setting

    def changes(self, setting: Setting) -> Setting:
        """Without the values that are the recipe's own."""
        return {
            key: value
            for key, value in setting.items()
            if key == keys.CONCURRENCY or key in self.axes.swept or value != self.axes.values[key][0]
        }

    def _algo(self, setting: Setting) -> str | None:
        """None if the setting leaves the recipe's quantization alone."""
        if not any(key.startswith("quantization.") for key in setting):
            return None
        own = self.base.quantization.algo if self.base.quantization else "none"
        return setting.get(keys.ALGO, own) or "none"

    def _name(self, setting: Setting) -> str:
        sizing = Sizing(foreseen_checkpoint(self.base, self.source.folder), self.base, self.card)
        algo = self._algo(setting) or sizing.whole.algo
        cache = setting.get(keys.KV_CACHE, sizing.whole.kv_cache), setting.get(keys.KV_DTYPE)
        others = {
            key: value
            for key, value in setting.items()
            if key not in (keys.ALGO, keys.KV_CACHE, keys.KV_DTYPE)
        }
        weights = others.pop("dtype", sizing.dtype) if algo == "none" else algo
        return ", ".join([str(weights), *["fp8 KV"] * ("fp8" in cache), *filter(None, [label(others)])])


def label(setting: Setting) -> str:
    """By the last word of each key."""
    return " ".join(
        f"{key.rpartition('.')[2]}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in setting.items()
    )


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[Setting]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
