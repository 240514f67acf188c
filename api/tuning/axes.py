"""The settings that a search varies, and the values that it may give them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmctl.bench.sweep import parse_axes
from llmctl.builder.targets import choose_toolchain
from llmctl.recipes.document import parse_value
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits

ALGO, KV_CACHE, KV_DTYPE = "quantization.algo", "quantization.kv_cache", "runtime.kv_cache_config.dtype"
CONCURRENCY, RATE = "bench.concurrency", "bench.request_rate"
BATCH, TOKENS = "runtime.max_batch_size", "runtime.max_num_tokens"
CAPACITY = "runtime.scheduler_config.capacity_scheduler_policy"
CHUNKING = "runtime.scheduler_config.context_chunking_policy"
BACKEND, SPECULATION = "backend", "runtime.speculative_config"

OF_A_PRECISION = (
    *("quantization", "dtype", "build", KV_DTYPE),
    *("runtime.kv_cache_config.max_attention_window", "runtime.kv_cache_config.sink_token_length"),
)
"""How the keys start that need another engine, or change its output."""
LEAST_TOKENS = 256


@dataclass
class Axes:
    """A run-time setting's first value is the recipe's own, unless it is the load or is swept."""

    values: dict[str, list[Any]] = field(default_factory=dict)
    swept: Collection[str] = ()
    """The keys whose values the user listed."""
    skipped: dict[str, str] = field(default_factory=dict)
    """What is not searched, and why."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        source: Checkpoint,
        sweeps: Sequence[str],
        pinned: Collection[str],
        *,
        on_gpu: bool,
    ) -> "Axes":
        listed = _listed(sweeps)
        if both := [key for key in listed if key in pinned]:
            raise InputError(
                f"{both[0].removeprefix('bench.')} is given by a flag and by --sweep; leave one out"
            )
        axes = cls(swept=list(listed))
        axes._add_precisions(recipe, source)
        axes._add_limits(recipe, Limits.resolve(source.config, recipe.build, recipe.runtime))
        axes._add_methods(recipe, on_gpu)
        given = [f"{key}." for key in (*pinned, *listed)]
        for key in list(axes.values):
            if any(f"{key}.".startswith(other) or other.startswith(f"{key}.") for other in given):
                del axes.values[key]
        axes.values |= listed
        axes.skipped = {key: why for key, why in axes.skipped.items() if f"{key}." not in given}
        return axes

    def split(self) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Those that make a precision, and the run-time ones."""
        own = {key: values for key, values in self.values.items() if key.startswith(OF_A_PRECISION)}
        return own, {key: values for key, values in self.values.items() if key not in own}

    def _add_precisions(self, recipe: Recipe, source: Checkpoint) -> None:
        if (source.algo, source.kv_cache) == ("none", "none"):
            self.values |= {ALGO: ["none", "fp8", "int4_awq"], KV_CACHE: ["none", "fp8"]}
            return
        self.skipped[ALGO] = "the model is quantized already"
        if source.kv_cache == "none":
            self.values[KV_DTYPE] = ["auto", "fp8"]

    def _add_limits(self, recipe: Recipe, limits: Limits) -> None:
        """With a load that the workload fixes, the batch limit takes the place of the concurrency."""
        bench = recipe.bench
        if bench.concurrency or bench.request_rate or CONCURRENCY in self.swept or RATE in self.swept:
            if CONCURRENCY not in self.swept:
                most = min(bench.concurrency or limits.max_batch_size, limits.max_batch_size)
                self.values[BATCH] = ladder(most)[::-1]
        else:
            self.values[CONCURRENCY] = ladder(limits.max_batch_size)
        if recipe.runtime.enable_chunked_prefill:
            halves = (limits.max_num_tokens >> shift for shift in range(1, 6))
            self.values[TOKENS] = [limits.max_num_tokens, *(size for size in halves if size >= LEAST_TOKENS)]
        else:
            self.skipped[TOKENS] = "enable_chunked_prefill is off"

    def _add_methods(self, recipe: Recipe, on_gpu: bool) -> None:
        scheduler, own = recipe.runtime.scheduler_config, recipe.runtime.speculative_config
        policies: list[str] = [scheduler.capacity_scheduler_policy, "GUARANTEED_NO_EVICT", "MAX_UTILIZATION"]
        self.values[CAPACITY] = list(dict.fromkeys(policies))
        if recipe.runtime.enable_chunked_prefill:
            policies = [scheduler.context_chunking_policy, "FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"]
            self.values[CHUNKING] = list(dict.fromkeys(policies))
        if recipe.backend == "auto":
            toolchain = choose_toolchain(recipe) if on_gpu else "tensorrt needs an NVIDIA GPU"
            self.values[BACKEND] = ["torch"] if isinstance(toolchain, str) else ["torch", "tensorrt"]
            if isinstance(toolchain, str):
                self.skipped[BACKEND] = toolchain.partition(";")[0]
        if own:
            self.values[SPECULATION] = [own.model_dump(mode="json", exclude_defaults=True), None]
        elif recipe.bench.dataset and recipe.weights == "pretrained":
            self.values[SPECULATION] = [None, {"decoding_type": "NGram"}]
        else:
            self.skipped[SPECULATION] = "only real weights and a --dataset show how many drafts are accepted"


def ladder(top: int) -> list[int]:
    """Every number to 16, then eight steps to each doubling, and `top`."""
    rungs = {*range(1, 17), *(step << shift for shift in range(1, top.bit_length()) for step in range(8, 16))}
    return [*sorted(rung for rung in rungs if rung < top), top]


def _listed(sweeps: Sequence[str]) -> dict[str, list[Any]]:
    listed = {}
    for key, texts in parse_axes(sweeps).items():
        if key in ("recipe", "model", "weights") or (
            key.startswith("bench") and key not in (CONCURRENCY, RATE)
        ):
            raise InputError(
                f"--sweep {key.removeprefix('bench.')}: `tune` keeps the model and the requests as they are; "
                "it varies the load, and how the engine is built and run"
            )
        documents = [parse_value(f"--sweep {key}", text) for text in texts]
        if problems := [f"{place}: {text}" for each in documents for place, text in each.problems]:
            raise InputError("\n".join(problems))
        listed[key] = [document.value for document in documents]
    return listed
