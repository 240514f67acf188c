"""Check and time the settings of FP8 GEMMs with adapters, for runtime/kernels/tuning/.

    python -m tools.tune_lora [ROWS ...]

The kernels overlap, so each setting is timed in whole layers of the Llama-3.1-8B shape, with four adapters of
rank 16, changing one setting at a time. Times are microseconds a layer.
"""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

import torch

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import swiglu
from llmctl.runtime.kernels.lora import Gate
from llmctl.runtime.kernels.lora_args import SPLIT_ROWS, LoraState
from llmctl.runtime.kernels.lora_linear import lora_linear
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.tuning.linear import LinearTiles
from llmctl.runtime.kernels.tuning.lora import FEW_ROWS, AdaptedTiles, ShrinkTiles, adapted_tiles
from llmctl.runtime.plugins.lora import Lora
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from tests.kernel_cases import attention_case, poisoned_output, relative_error
from tools.trials import BF16, DEVICE, microseconds, tensor
from tools.tune_attention import OP

GEMMS = {
    "qkv": (4096, [4096, 1024, 1024]),
    "out": (4096, [4096]),
    "gate_up": (4096, [14336, 14336]),
    "down": (14336, [4096]),
}
SHRINKS = [
    (16, 16, 256, 2, 2, 4), (16, 16, 512, 2, 4, 3), (32, 16, 256, 4, 4, 3), (64, 16, 256, 2, 4, 3),
    (32, 32, 256, 2, 4, 3), (32, 32, 256, 4, 4, 3), (32, 32, 128, 4, 4, 3), (32, 64, 128, 4, 4, 3),
    (32, 64, 128, 8, 4, 3), (64, 64, 128, 1, 4, 3), (64, 64, 128, 2, 4, 3), (64, 64, 128, 4, 4, 3),
    (64, 64, 128, 8, 4, 3),
]  # fmt: skip
TILES = [
    (64, 32, 256, 4, 6), (64, 64, 256, 4, 5), (64, 128, 128, 4, 4), (64, 128, 256, 4, 4),
    (128, 128, 128, 4, 3), (128, 128, 128, 8, 5), (128, 256, 128, 8, 4),
]  # fmt: skip
RANKS = (16,) * 4
Choice = dict[str, AdaptedTiles | None]
"""None is the GEMM without adapters."""


@cache
def case(name: str, count: int, copy: int) -> tuple[Lora, Fp8Linear, LoraState]:
    depth, widths = GEMMS[name]
    columns, holders = torch.zeros((512, 2), dtype=torch.int32), torch.arange(len(RANKS)) + 1
    columns[: sum(RANKS), 0] = torch.arange(sum(RANKS)) + 1
    columns[: sum(RANKS), 1] = holders.repeat_interleave(torch.tensor(RANKS))
    owners = holders[torch.arange(count) // (1 if count <= FEW_ROWS else 128) % len(RANKS)].int()
    pool = tensor((513, len(widths) * depth + sum(widths)), BF16, copy)
    tables = owners.to(DEVICE), columns.to(DEVICE), tensor((8192 * 3 * 512,), BF16)
    linear = Fp8Linear(name, tensor((sum(widths), depth), FP8, copy), None, 0.01, 0.01, (1.0, 1.0))
    op = Lora(0, 0, widths[0], [*widths, 0][1], 1e-4, 2e-4, 3e-4)
    return op, linear, LoraState(tensor((count + 128, depth), FP8)[:count], pool, *tables)


@cache
def ops() -> GpuOps:
    return GpuOps(BF16, torch.device(DEVICE))


def multiply(op: Lora, linear: Fp8Linear, step: LoraState, tiles: AdaptedTiles | None) -> torch.Tensor:
    gated = linear.name == "gate_up"
    if not tiles:
        return ops().gated_linear(step.source, linear, 1.0) if gated else ops().linear(step.source, linear)
    gate, dtype = (Gate(), FP8) if gated else (None, BF16)
    return lora_linear(op, linear.weight, linear.scale, step, dtype, tiles, gate)


@cache
def attention(count: int) -> partial:
    qkv, state = attention_case(OP, (192,) * count, (), span=1, dtype=BF16, cache_dtype=FP8, device=DEVICE)
    return partial(OP.kernel, poisoned_output(OP, qkv), qkv, *state)


def layer_time(count: int, choice: Choice) -> float:
    norm = partial(add_norm, None, tensor((count, 4096), BF16), tensor((4096,), BF16), 1e-5, 0.1)
    before = {"qkv": norm, "out": attention(min(count, 64)), "gate_up": norm, "down": lambda: None}

    def run() -> None:
        for copy in (0, 1):
            for name, tiles in choice.items():
                before[name]()
                multiply(*case(name, count, copy), tiles)

    return microseconds(run) / 2


def error(name: str, count: int, tiles: AdaptedTiles | None) -> float:
    op, linear, step = case(name, count, 0)
    expected = torch.empty((count, linear.width), device=DEVICE)
    op.reference(expected, ops().linear(step.source, linear), *step)
    expected = swiglu(expected, (1.0, 1.0), 1.0) if name == "gate_up" else expected
    return relative_error(multiply(op, linear, step, tiles), expected)


def shipped(count: int) -> Choice:
    weights = {name: case(name, count, 0)[1].weight for name in GEMMS}
    return {name: adapted_tiles(count, weights[name], GEMMS[name][1], name == "gate_up") for name in weights}


def changes(count: int) -> Iterator[tuple[str, list]]:
    yield "shrink", [ShrinkTiles(*each) for each in SHRINKS if each[3] * count <= max(count, SPLIT_ROWS)]
    heights = range(min(count // 8, 128), max(count, 64) + 1)
    yield "gemm", [LinearTiles(*each, band=16) for each in TILES if each[0] in heights]


def measure(count: int) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    best = shipped(count)
    base, before = layer_time(count, dict.fromkeys(GEMMS)), layer_time(count, best)
    print(f"== {count} rows: {base:.1f} without adapters, {before:.1f} as shipped")
    for field, settings in changes(count):
        for name in GEMMS:
            tried = [best[name]._replace(**{field: setting}) for setting in settings]
            times = sorted((layer_time(count, {**best, name: tiles}), tiles) for tiles in tried)
            best[name] = times[0][1]
            cells = [f"{','.join(map(str, getattr(tiles, field)))} {time:.1f}" for time, tiles in times[:4]]
            print(
                f"{name} {field}: {' | '.join(cells)}; error {error(name, count, best[name]):.4f}", flush=True
            )


def compile_one(job: tuple[str, AdaptedTiles]) -> None:
    with suppress(Exception):  # It fails again when it is measured.
        multiply(*case(job[0], 64, 0), job[1])


def main(counts: list[int]) -> None:
    context, jobs = multiprocessing.get_context("fork"), set()
    for count in counts:
        shrinks, gemms = (settings for _, settings in changes(count))
        jobs |= {AdaptedTiles(each, gemms[0]) for each in shrinks}
        for splits in {each.splits: each for each in shrinks}.values():
            jobs |= {AdaptedTiles(splits, each) for each in gemms}
    with context.Pool() as pool:
        pool.map(compile_one, [(name, tiles) for tiles in jobs for name in GEMMS], 1)
    for count in counts:
        child = context.Process(target=measure, args=(count,))
        child.start()
        child.join()


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [64, 128, 256, 1024])
