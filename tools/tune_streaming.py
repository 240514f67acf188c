"""Check and time the streaming GEMM against the other kernels, for runtime/kernels/tuning/streaming.py.

    python -m tools.tune_streaming [fp8 qwen bf16 int4]

Its kernels overlap, so a trial is a decode step of a few whole layers, in microseconds a layer. `off` is
without the streaming GEMM, and errors are distances from its logits. `table` is the tier as it stands, and
the other lines change one thing in it.
"""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from llmctl.api.self_test.cases import FP8_CACHE, Case
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import Inputs, bare_step
from llmctl.runtime.executor.cache_tensors import CacheTensors
from llmctl.runtime.executor.probes import probe_setup
from llmctl.runtime.kernels.tuning.streaming import INT4_STREAM_TIERS, STREAM_TIERS, StreamTiles, Tier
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
LIMITS = Limits(max_batch_size=64, max_num_tokens=2048, max_seq_len=2048, tokens_per_block=64)
TABLES = dict(STREAM_TIERS), dict(INT4_STREAM_TIERS)
"""As they stand, since trials write to the real ones."""
OFF = (None, None, None)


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
    (INT4_STREAM_TIERS if name == "int4" else STREAM_TIERS)[tier_of(name, rows)] = tier


def tier_of(name: str, rows: int) -> int:
    return min(most for most in TABLES[name == "int4"] if rows <= most)


@cache
def step_of(name: str, layers: int, rows: int) -> tuple[partial[torch.Tensor], torch.Tensor]:
    setup, backend = model(name, layers)
    run = partial(backend.forward, decode_state(setup, rows))
    set_tier(name, rows, OFF)
    return run, run()


def step_trial(name: str, layers: int, rows: int, tier: Tier) -> Trial:
    run, expected = step_of(name, layers, rows)
    set_tier(name, rows, tier)
    return Trial(run, model(name, layers)[1].weight_bytes / layers, relative_error(run(), expected), layers)


def changes(tiles: StreamTiles) -> Iterator[dict[str, int]]:
    yield from ({"release": steps} for steps in (0, 4, 8, 1000) if steps != tiles.release)
    yield from ({"stages": stages} for stages in (tiles.stages - 1, tiles.stages + 1))
    yield {"step": 2 * tiles.step, "stages": max(2, tiles.stages // 2)}
    yield {"resident": 2, "stages": max(2, tiles.stages // 2)}
    if tiles.slices > 1 or tiles.splits > 1:
        yield {"splits": 1 if tiles.splits > 1 else 2, "resident": 2}


def steps(name: str, counts: tuple[int, ...], quick: bool) -> Candidates:
    for rows in counts:
        tier = TABLES[name == "int4"][tier_of(name, rows)]
        settings: dict[str, Tier] = {"off": OFF, "table": tier}
        for at, (role, tiles) in enumerate(zip(("narrow", "wide", "gated"), tier, strict=True)):
            if tiles:
                for change in changes(tiles):
                    settings[f"{role} {change}"] = (*tier[:at], tiles._replace(**change), *tier[at + 1 :])
        for label, each in settings.items():
            yield f"{name}x{rows}", label, partial(step_trial, name, 1 if quick else LAYERS, rows, each)


fp8 = partial(steps, "fp8", (1, 8, 16, 32, 64))
qwen = partial(steps, "qwen", (1,))
bf16 = partial(steps, "bf16", (1, 32))
int4 = partial(steps, "int4", (1, 8, 16, 32, 64))

if __name__ == "__main__":
    main("tools.tune_streaming", list(MODELS))
