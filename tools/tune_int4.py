"""Check and time the INT4 kernel's settings at the Llama-3.1-8B shapes, for runtime/kernels/tuning/.

    python -m tools.tune_int4 [SECONDS [ROWS ...]]

Candidates are compiled in parallel, most important first, for part of the time. Each row count
then runs in its own process, so a crash loses little. A setting is printed as rows, columns, slices, warps
and stages. Every time is in microseconds and includes a norm.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch

from llmctl.runtime.backends import plain_ops
from llmctl.runtime.kernels import int4
from llmctl.runtime.kernels.activation import swiglu
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.tuning.int4 import Int4Tiles
from llmctl.runtime.weights.int4 import Int4Linear
from tests.kernel_cases import relative_error

DEVICE, BF16 = "cuda", torch.bfloat16
GEMMS = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
SMOOTHED = ("out",)
SETTINGS = {
    1: [(2, 32, 8, 8, 4), (2, 16, 4, 4, 4), (2, 32, 4, 4, 4), (2, 16, 8, 8, 4), (2, 32, 16, 16, 3),
        (2, 64, 4, 4, 3), (2, 32, 2, 2, 5), (2, 32, 8, 8, 7), (2, 16, 4, 4, 7), (2, 32, 4, 4, 3),
        (8, 32, 8, 8, 4), (8, 32, 4, 4, 4), (8, 64, 1, 4, 4)],
    8: [(8, 32, 16, 16, 3), (8, 32, 8, 8, 4), (8, 32, 4, 4, 4), (8, 16, 4, 4, 4), (8, 64, 4, 4, 3),
        (8, 64, 1, 4, 4)],
    16: [(16, 32, 8, 8, 4), (16, 32, 4, 4, 4), (16, 64, 2, 2, 4), (16, 64, 1, 4, 5), (16, 128, 1, 4, 4)],
    64: [(32, 32, 4, 4, 4), (32, 64, 4, 4, 3), (16, 64, 1, 4, 5), (32, 64, 1, 4, 5), (64, 64, 1, 4, 4),
         (64, 128, 1, 8, 4), (64, 128, 1, 4, 3)],
    128: [(32, 64, 1, 4, 5), (64, 64, 1, 4, 4), (128, 128, 1, 8, 3), (128, 256, 1, 8, 3)],
    256: [(64, 64, 1, 4, 4), (64, 128, 1, 8, 4), (128, 128, 1, 8, 3), (128, 256, 1, 8, 3),
          (256, 128, 1, 8, 3)],
}  # fmt: skip
SETTINGS[512] = SETTINGS[1024] = SETTINGS[256][1:]


def candidates(count: int) -> list[Int4Tiles]:
    return [Int4Tiles(*setting, ahead=1024) for setting in SETTINGS[count]]


@cache
def weights(name: str, copy: int = 0) -> Int4Linear:
    width, depth = GEMMS[name]
    words = torch.randint(-(2**15), 2**15, (width, depth // 4), dtype=torch.int16, device=DEVICE)
    groups = torch.rand(depth // 128, width, 2, dtype=BF16, device=DEVICE)
    groups[..., 0] *= 0.005
    groups[..., 1] = (groups[..., 1] * 15).round()
    linear = Int4Linear(name, words, groups=groups, group_size=128, inputs=depth)
    return replace(linear, smoothing=inputs(1, depth)[0] if name in SMOOTHED else None)


@cache
def inputs(count: int, depth: int, copy: int = 0) -> torch.Tensor:
    return torch.randn(count, depth, dtype=BF16, device=DEVICE)


def multiply(x: torch.Tensor, linear: Int4Linear, tiles: Int4Tiles | None) -> torch.Tensor:
    """None unpacks the weights for cuBLAS."""
    if tiles:
        return int4.linear(x, linear, tiles, gate=linear.name == "gate_up")
    y = int4.arranged(x, linear) @ int4.unpacked(linear, x.dtype).T
    return swiglu(y, (1.0, 1.0), None) if linear.name == "gate_up" else y


def norm(count: int) -> torch.Tensor:
    return add_norm(None, inputs(count, 4096, 1), inputs(1, 4096)[0], 1e-5, None)[0]


def microseconds(run: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        run()
    finally:
        graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(6):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / 6


def label(tiles: Int4Tiles | None) -> str:
    return ",".join(map(str, tiles[:5])) if tiles else "cuBLAS"


def rank(name: str, count: int, compiled: set[tuple[str, Int4Tiles]]) -> list[Int4Tiles | None]:
    """Print one line, and return the correct candidates, fastest first."""
    x, first = inputs(count, GEMMS[name][1]), weights(name)
    copies = [weights(name, copy) for copy in range(max(4, 2**27 // first.weight.nbytes))]  # Beyond the L2.
    expected = x.float() @ first.dense().T
    expected = plain_ops.swiglu(expected, (1.0, 1.0), None) if name == "gate_up" else expected
    norm(count)

    def run(tiles: Int4Tiles | None) -> None:
        for linear in copies:
            norm(count)
            multiply(x, linear, tiles)

    times, failures = {}, []
    ready = [tiles for tiles in candidates(count) if (name, tiles) in compiled]
    for tiles in [*ready, None] if count >= 128 else ready:
        try:
            if (error := relative_error(multiply(x, first, tiles), expected)) < 0.01:
                times[tiles] = microseconds(partial(run, tiles)) / len(copies)
            else:
                failures.append(f"{label(tiles)} WRONG by {error:.3f}")
        except Exception as problem:
            failures.append(f"{label(tiles)} {str(problem)[-60:]!r}")
    ranked = sorted(times, key=times.__getitem__)
    cells = [f"{label(tiles)} {times[tiles]:.1f}" for tiles in ranked]
    print(f"{name} {count}:", " | ".join(cells + failures), flush=True)
    return ranked


def tune_layer(count: int, ranked: dict[str, list]) -> None:
    """Fetching ahead depends on the kernel before, so it is tried in a layer that lacks only attention."""
    best = {name: settings[0] for name, settings in ranked.items()}

    def run(chosen: dict[str, Int4Tiles]) -> None:
        for copy in (0, 1, 2, 3):
            step = {
                name: partial(multiply, linear=weights(name, copy), tiles=chosen[name]) for name in chosen
            }
            step["qkv"](norm(count))
            step["out"](inputs(count, 4096))
            step["down"](step["gate_up"](norm(count)))

    for name, settings in ranked.items():
        depths = (0, 1024, 2048, 4096, 14336)[: 5 if name == "down" else 4]
        tried = [
            tiles._replace(ahead=ahead) for tiles in settings[: 4 if count == 1 else 2] for ahead in depths
        ]
        times = {tiles: microseconds(partial(run, {**best, name: tiles})) / 4 for tiles in tried}
        best[name] = min(times, key=times.__getitem__)
        cells = [f"{label(t)} " * (not t.ahead) + f"{times[t]:.1f}" for t in tried]
        print(f"layer {count}, {name} ahead {depths}:", " ".join(cells), flush=True)
    print(f"layer {count}: {times[best['down']]:.1f} with", *(f"{label(t)}+{t.ahead}" for t in best.values()))


def measure(count: int, compiled: set[tuple[str, Int4Tiles]]) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    ranked = {name: rank(name, count, compiled) for name in GEMMS}
    if count <= 16 and all(ranked.values()):
        tune_layer(count, ranked)
    sys.stdout.flush()


def compile_one(job: tuple[str, Int4Tiles | None]) -> tuple[str, Int4Tiles | None]:
    name, tiles = job
    try:
        norm(1)
        multiply(inputs(1, GEMMS[name][1]), weights(name), tiles)
    except Exception:
        pass  # It fails again when it is measured, and is reported there.
    return job


def main(seconds: float, counts: list[int]) -> None:
    start, context, compiled = time.monotonic(), multiprocessing.get_context("fork"), set()
    jobs = [(name, tiles) for count, name in product(counts, GEMMS) for tiles in candidates(count)]
    jobs = list(dict.fromkeys([*product(GEMMS, [None]), *jobs]))
    with context.Pool(min(16, multiprocessing.cpu_count())) as pool:
        results = pool.imap_unordered(compile_one, jobs)
        try:
            for _ in jobs:
                compiled.add(results.next(max(0, start + 0.6 * seconds - time.monotonic())))
        except multiprocessing.TimeoutError:
            pass
    print(f"compiled {len(compiled)} of {len(jobs)} in {time.monotonic() - start:.0f} s", flush=True)
    for count in counts:
        child = context.Process(target=measure, args=(count, compiled))
        child.start()
        child.join(max(0, start + seconds - time.monotonic()))
        child.kill()
    print(f"took {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 120, [int(rows) for rows in sys.argv[2:]] or list(SETTINGS))
