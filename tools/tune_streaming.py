"""Check and time Hopper's GEMMs for few rows, for `STREAM_TIERS` and `HOPPER_INT4_TIERS` in kernels/tuning/.

    python -m tools.tune_streaming [fp8 qwen bf16 int4]

Kernels overlap, so a trial is a decode step of a few whole layers, in microseconds a layer. `off` leaves the
GEMMs to the other kernels, and errors are distances from its logits. `table` is the tier as it stands, and
the other lines change one thing in it.
"""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from llmctl.api.self_test.cases import FP8_CACHE, Case
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import Inputs, bare_step
from llmctl.runtime.executor.cache_tensors import CacheTensors
from llmctl.runtime.executor.probes import probe_setup
from llmctl.runtime.kernels.tuning.int4 import HOPPER_INT4_TIERS, HopperInt4Tiles
from llmctl.runtime.kernels.tuning.streaming import STREAM_TIERS, StreamTiles
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.setup import Setup
from tests.kernel_cases import relative_error
from tools.trials import BF16, DEVICE, Candidates, Trial, main

KEYS = "model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
LLAMA_8B, QWEN_7B = ("llama", 4096, 14336, 32, 8), ("qwen2", 3584, 18944, 28, 4)
MODELS = {
    "fp8": (LLAMA_8B, {"quant_algo": "FP8"}),
    "qwen": (QWEN_7B, {"quant_algo": "FP8"}),
    "bf16": (LLAMA_8B, {}),
    "int4": (LLAMA_8B, {"quant_algo": "W4A16_AWQ", "group_size": 128}),
}
LAYERS, CONTEXT, LONG_CONTEXT = 4, 192, 1100
LIMITS = Limits(max_batch_size=256, max_num_tokens=2048, max_seq_len=2048, tokens_per_block=64)
Tiles = StreamTiles | HopperInt4Tiles
Tier = tuple[Tiles | None, ...]


class Table(NamedTuple):
    tiers: dict[int, Any]
    original: dict[int, Any]
    """As it stands, since trials write to `tiers`."""
    roles: tuple[str, ...]

    def tier_of(self, rows: int) -> int:
        return min(most for most in self.tiers if rows <= most)


TABLES = dict.fromkeys(MODELS, Table(STREAM_TIERS, dict(STREAM_TIERS), ("narrow", "wide", "gated")))
TABLES["int4"] = Table(HOPPER_INT4_TIERS, dict(HOPPER_INT4_TIERS), ("ordinary", "deep", "wide", "gated"))


@cache
def model(name: str, layers: int) -> tuple[Setup, TorchBackend]:
    """Its head is tiny."""
    shape, quantization = MODELS[name]
    config = dict(zip(KEYS, shape, strict=True), num_hidden_layers=layers, max_position_embeddings=2048)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint.open(Case(name, config, quantization | FP8_CACHE).write(Path(folder, name)))
        setup = probe_setup(checkpoint, torch.device(DEVICE), BF16, LIMITS)
        return setup, TorchBackend(setup)


def decode_state(setup: Setup, rows: int) -> dict[str, torch.Tensor]:
    context = LONG_CONTEXT if rows in (8, 32) else CONTEXT
    inputs, step = Inputs(setup), bare_step(setup, [[0] * (context + 1)] * rows, own_blocks=True)
    step.starts, step.counts, step.token_ids = step.starts + context, np.ones(rows, int), list(range(rows))
    cache = CacheTensors(setup, num_blocks=step.tables[0].size + 1).state
    for tensor in filter(torch.is_floating_point, cache.values()):
        tensor.copy_(torch.randn(tensor.shape, device=DEVICE))
    inputs.upload(step, shape := inputs.shape_of(step))
    return constant_state(setup) | cache | inputs.state(shape)


def set_tier(name: str, rows: int, tier: Tier) -> None:
    TABLES[name].tiers[TABLES[name].tier_of(rows)] = tier


@cache
def step_of(name: str, layers: int, rows: int) -> tuple[partial[torch.Tensor], torch.Tensor]:
    setup, backend = model(name, layers)
    run = partial(backend.forward, decode_state(setup, rows))
    set_tier(name, rows, (None,) * len(TABLES[name].roles))
    return run, run()


def step_trial(name: str, layers: int, rows: int, tier: Tier) -> Trial:
    run, expected = step_of(name, layers, rows)
    set_tier(name, rows, tier)
    return Trial(run, model(name, layers)[1].weight_bytes / layers, relative_error(run(), expected), layers)


def changes(tiles: Tiles) -> Iterator[dict[str, Any]]:
    yield from ({"release": steps} for steps in (-1, 0, 4, 8, 1000) if steps != tiles.release)
    if isinstance(tiles, StreamTiles) or not tiles.input_stages:  # INT4's kernel for many rows has none.
        yield from ({"ahead": size} for size in (0, 16, 32, 48, 64, 96) if size != tiles.ahead)
    yield from ({"stages": stages} for stages in (tiles.stages - 1, tiles.stages + 1))
    yield {"resident": 2, "stages": max(2, tiles.stages // 2)}
    if isinstance(tiles, StreamTiles):
        yield {"step": 2 * tiles.step, "stages": max(2, tiles.stages // 2)}
    elif tiles.input_stages:
        yield from ({"input_stages": stages} for stages in (tiles.input_stages - 1, tiles.input_stages + 1))
    if tiles.slices > 1 or tiles.splits > 1:
        yield {"splits": 1 if tiles.splits > 1 else 2, "resident": 2}


def steps(name: str, counts: tuple[int, ...], quick: bool) -> Candidates:
    for rows in counts:
        tier = TABLES[name].original[TABLES[name].tier_of(rows)]
        settings: dict[str, Tier] = {"off": (None,) * len(tier), "table": tier}
        for at, (role, tiles) in enumerate(zip(TABLES[name].roles, tier, strict=True)):
            if tiles:
                for change in changes(tiles):
                    settings[f"{role} {change}"] = (*tier[:at], tiles._replace(**change), *tier[at + 1 :])
        for label, each in settings.items():
            yield f"{name}x{rows}", label, partial(step_trial, name, 1 if quick else LAYERS, rows, each)


fp8 = partial(steps, "fp8", (1, 8, 16, 32, 64))
qwen = partial(steps, "qwen", (1,))
bf16 = partial(steps, "bf16", (1, 32))
int4 = partial(steps, "int4", (1, 4, 8, 16, 32, 64, 128, 256))

if __name__ == "__main__":
    main("tools.tune_streaming", list(MODELS))
