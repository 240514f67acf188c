"""What `llmctl plan` does: whether a model fits a card, and how fast it could be. No torch, no weights."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from llmctl import quant
from llmctl.api.selection import Selection
from llmctl.bench.cards import find_card
from llmctl.bench.ceiling import ModelCost, count_work
from llmctl.bench.ideal_schedule import RequestShape
from llmctl.bench.report import FORMAT_VERSION, Report
from llmctl.bench.sizing import Sizing
from llmctl.bench.workload import DEFAULT_LENGTH
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.folder import Checkpoint

MOST_PROMPT_STEPS = 50_000
"""The ceiling is counted step by step, so a huge batch is counted as a smaller one."""


def plan(
    model: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    gpu: str | None = None,
    isl: int | None = None,
    osl: int | None = None,
    overrides: Sequence[str] = (),
) -> Report:
    """What `llmctl plan --json` prints. The arguments are its flags, and `overrides` is `--set`."""
    named = (None if name is None else str(name) for name in (recipe, model))
    return plan_for(Selection(recipe=next(named), model=next(named), overrides=overrides), gpu, isl, osl)


def plan_for(selection: Selection, gpu: str | None, isl: int | None, osl: int | None) -> Report:
    card, (recipe, opened) = find_card(gpu), selection.load()
    lengths = {f"bench.{key}": value for key, value in (("isl", isl), ("osl", osl)) if value is not None}
    recipe = load_recipe(recipe, values=lengths)
    if opened:
        sizing = Sizing(opened.checkpoint, opened.within_limits(recipe), card)
    else:
        sizing = Sizing(foreseen_checkpoint(recipe, hub.fetch_for(recipe, weights=False)), recipe, card)
    request = RequestShape(_mean_length(recipe.bench.isl), _mean_length(recipe.bench.osl))
    if (length := request.input_tokens + request.output_tokens) > sizing.limits.max_seq_len:
        raise InputError(
            f"a request has {length:,} tokens, but max_seq_len is {sizing.limits.max_seq_len:,}; "
            "lower --isl or --osl, or raise --max-seq-len"
        )
    problem = sizing.problem(length)
    memory = None if problem else sizing.memory_plan()
    batch = min(memory.sequences_held(length, sizing.limits), sizing.limits.max_batch_size) if memory else 0
    return {
        "format_version": FORMAT_VERSION,
        "kind": "plan",
        "model": recipe.model,
        "weights": recipe.weights,
        "quantization": sizing.whole.algo,
        "dtype": sizing.dtype,
        "cache_dtype": "float8_e4m3fn" if sizing.fp8_cache else sizing.dtype,
        "device": card.name,
        "tensor_parallel_size": recipe.build.tensor_parallel_size,
        "isl": request.input_tokens,
        "osl": request.output_tokens,
        "fits": problem is None,
        "problem": problem,
        "device_bytes": card.memory_bytes,
        "weights_bytes": sizing.footprint.weights,
        "activation_bytes": sizing.headroom(sizing.limits).activation_bytes,
        "cache_bytes": memory.cache_bytes if memory else 0,
        "cache_bound": memory.bound if memory else None,
        "cache_bytes_per_token": sizing.cache_bytes_per_token(),
        "state_bytes_per_sequence": sizing.state_bytes_per_sequence(),
        "max_sequences": 0 if problem else max(batch, sizing.max_sequences(length)),
        "batch_size": batch,
        "ceiling": _ceiling(sizing, request, batch) if batch and card.rates else None,
    }


def foreseen_checkpoint(recipe: Recipe, source: Path) -> Checkpoint:
    """The config and the formats that the recipe's checkpoint will have. Its folder may not exist."""
    found = Checkpoint.open(source)
    is_quantized = (found.algo, found.kv_cache) != ("none", "none")
    if recipe.weights == "pretrained" and (is_quantized or not recipe.quantization):
        return found
    with tempfile.TemporaryDirectory() as folder:
        shape_only = recipe.model_copy(update={"weights": "random"})
        return quant.quantize(shape_only, Path(folder, "checkpoint"), source)


def _mean_length(length: int | str | None) -> int:
    if not isinstance(length, str):
        return length or DEFAULT_LENGTH
    kind, first, second = length.split(":")
    return (int(first) + int(second)) // 2 if kind == "uniform" else int(first)


def _ceiling(sizing: Sizing, request: RequestShape, batch: int) -> dict[str, Any]:
    """Of `bench`'s default workload, two full batches, and of one request alone."""
    assert sizing.card.rates
    rates = sizing.card.rates.times(sizing.recipe.build.tensor_parallel_size)
    cost, tokens = ModelCost(sizing.whole.config, sizing.precision), sizing.limits.max_num_tokens

    def seconds(shape: RequestShape, count: int) -> float:
        return count_work(cost, [shape] * count, batch, tokens).seconds(rates)

    count = max(1, min(2 * batch, MOST_PROMPT_STEPS * tokens // request.input_tokens))
    alone, prompt = seconds(request, 1), seconds(request._replace(output_tokens=1), 1)
    return {
        "output_tokens_per_s": count * request.output_tokens / seconds(request, count),
        "one_request": {
            "output_tokens_per_s": request.output_tokens / alone,
            "ttft_ms": 1e3 * prompt,
            "tpot_ms": 1e3 * (alone - prompt) / request.decode_steps if request.decode_steps else None,
        },
        "rates": asdict(rates),
    }
