"""Check and time the experts' kernels at real models' shapes, for runtime/kernels/expert_tiles.py.

    python -m tools.tune_experts check [CASE ...]      # the shipped settings against float32, and their speed
    python -m tools.tune_experts SECONDS [CASE ...]    # rank the candidates for each GEMM

A case is a shape and an encoding, such as `qwen3-30b:FP8_BLOCKS`. `check` tries even routing, then overloaded
and empty experts, and exits with 1 if a result is wrong or differs between two runs. A time is that of the
whole layer, in microseconds. The floor, in brackets, is the longer of reading the experts that were touched
and of the arithmetic, at an H100's rates.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product, starmap
from typing import Any

import torch

from llmctl.runtime.kernels.expert_tiles import ExpertTiles, GemmTiles, GemvTiles, expert_tiles
from llmctl.runtime.kernels.experts import Activation, Router, experts
from llmctl.runtime.weights.experts import Encoding
from tests.expert_cases import GPU_TOLERANCES, SHAPES, experts_case, routed_tokens
from tests.kernel_cases import relative_error
from tools.tune_int4 import microseconds

BF16 = torch.bfloat16
BYTES_PER_US, FP8_FLOPS_PER_US, BF16_FLOPS_PER_US = 3.06e6, 1294e6, 790e6
TUNED = {
    "qwen3-30b:FP8_BLOCKS": (1, 4, 32, 256, 768, 8192),
    "qwen3-30b:FP8": (1, 32, 256, 768, 8192),
    "qwen3-30b:PLAIN": (1, 32, 256, 768, 8192),
    "gpt-oss-20b:MXFP4": (1, 32, 128, 384, 8192),
}
CHECKED = [
    *TUNED, "qwen3.5-35b:FP8_BLOCKS", "granite-1b:PLAIN", "granite-1b:FP8", "mixtral:PLAIN", "mixtral:FP8",
    "gpt-oss-20b:PLAIN",
]  # fmt: skip
CHECKED_TOKENS = (1, 7, 32, 256, 1001, 8192)
# Up to so many rows for the average expert: rows, columns, step (in bytes of FP8), warps and stages.
SETTINGS = {
    0.5: [(16, 128, 128, 4, 3), (16, 128, 128, 8, 6), (16, 128, 256, 8, 3), (16, 64, 128, 4, 6),
          (16, 64, 256, 4, 4), (16, 32, 256, 4, 4), (16, 32, 256, 2, 4), (16, 64, 128, 4, 4)],
    10: [(16, 128, 128, 4, 3), (16, 128, 128, 8, 3), (16, 128, 128, 4, 4), (16, 64, 128, 4, 4),
         (16, 64, 256, 4, 3), (16, 64, 128, 4, 3)],
    24: [(32, 128, 128, 4, 3), (32, 128, 128, 8, 3), (32, 64, 128, 4, 4), (32, 64, 128, 4, 3),
         (64, 128, 128, 4, 3), (64, 64, 128, 4, 4)],
    64: [(64, 128, 128, 4, 3), (64, 128, 128, 8, 4), (64, 64, 128, 4, 4), (64, 64, 128, 4, 3),
         (128, 128, 128, 8, 3)],
    2**31: [(128, 128, 128, 8, 4), (128, 128, 128, 8, 3), (128, 64, 128, 8, 3), (64, 128, 128, 4, 3),
            (128, 64, 128, 4, 3), (128, 256, 128, 8, 4)],
}  # fmt: skip
GEMVS = {
    encoding: [None, *product(*(starmap(GemvTiles, tiles) for tiles in (gate_up, down)))]
    for encoding, gate_up, down in (
        (Encoding.FP8_BLOCKS, [(4, 4), (8, 4), (16, 4)], [(4, 8), (8, 8), (8, 16), (16, 16)]),
        (Encoding.MXFP4, [(16, 4), (32, 4), (32, 8)], [(16, 8), (16, 16), (16, 32)]),
    )
}
"""For one token. None is the grouped GEMM."""
FIELDS = ("gemvs", "gate_up", "down")
Job = tuple[str, int, str, Any]


@cache
def layer(case: str, device: str = "cuda") -> tuple:
    shape, encoding = case.split(":")
    return experts_case(SHAPES[shape], Encoding[encoding], BF16, device)


def run(case: str, x: torch.Tensor, changes: dict[str, Any]) -> torch.Tensor:
    plugin, state = layer(case)
    router, bias, gate_up, down = plugin.weights(*state)
    tiles: ExpertTiles = expert_tiles(len(x), plugin.top_k, gate_up, down, BF16)._replace(**changes)
    out = torch.empty_like(x) if torch.cuda.is_current_stream_capturing() else torch.full_like(x, torch.nan)
    routing = Router(router, bias, plugin.top_k, True)
    experts(out, x, routing, gate_up, down, Activation(limit=plugin.limit), tiles)
    return out


def candidates(case: str, tokens: int, gemm: str) -> Iterator[Any]:
    shape, encoding = SHAPES[case.partition(":")[0]], Encoding[case.partition(":")[2]]
    load = tokens * shape.top_k / shape.experts
    blocks, packed = encoding == Encoding.FP8_BLOCKS, encoding == Encoding.MXFP4
    gemvs = GEMVS.get(encoding, []) if tokens == 1 else []
    if gemm == "gemvs" or gemvs:
        yield from gemvs if gemm == "gemvs" else []
        return
    for rows, columns, step, warps, stages in next(each for most, each in SETTINGS.items() if load <= most):
        if (columns > 128 and (blocks or gemm == "gate_up")) or (packed and step > 128):
            continue
        tiles = GemmTiles(rows, columns, step if encoding else step // 2, warps, stages)
        yield from [tiles] if packed else [tiles, tiles._replace(tma=True)]


def tolerance(case: str) -> float:
    return GPU_TOLERANCES[Encoding[case.partition(":")[2]]]


def expected(case: str, x: torch.Tensor) -> torch.Tensor:
    plugin, state = layer(case)
    out = torch.empty_like(x, dtype=torch.float32)
    plugin.reference(out, x, *state)
    return out


def timer(case: str, tokens: int) -> tuple[Callable[[dict], float], float]:
    """What times a layer with some tiles changed, and the floor. Small inputs take turns, to miss the L2."""
    plugin, state = layer(case)
    router, bias, gate_up, down = plugin.weights(*state)
    inputs = [
        torch.randn(tokens, router.shape[1], dtype=BF16, device="cuda") for _ in range(max(1, 16 // tokens))
    ]
    touched = sum(len(plugin.route(x, router, bias)[1].unique()) for x in inputs) / len(inputs)
    stored = sum(tensor.nbytes for tensor in (*gate_up[1:], *down[1:]) if tensor is not None) / len(router)
    rate = FP8_FLOPS_PER_US if gate_up.weight.itemsize == 1 else BF16_FLOPS_PER_US
    flops = 6 * tokens * plugin.top_k * router.shape[1] * gate_up.weight.shape[2]

    def measure(changes: dict[str, Any]) -> float:
        return microseconds(lambda: [run(case, x, changes) for x in inputs]) / len(inputs)

    return measure, max(touched * stored / BYTES_PER_US, flops / rate)


def check(case: str) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    cells, worst = [], 0.0
    for tokens in CHECKED_TOKENS:
        for skewed in (False, True):
            x = routed_tokens(tokens, *layer(case), skewed=skewed)
            got = run(case, x, {})
            error = (
                relative_error(got, expected(case, x)) if torch.equal(got, run(case, x, {})) else torch.inf
            )
            worst = max(worst, error if error == error else torch.inf)
        measure, floor = timer(case, tokens)
        cells.append(f"{tokens}: {measure({}):.1f} ({floor:.1f})")
    print(f"{case} error {worst:.4f} |", " | ".join(cells), flush=True)
    sys.exit(worst > tolerance(case))


def label(tiles: Any) -> str:
    if not isinstance(tiles, GemmTiles):
        return " ".join(f"{each.columns},{each.warps}" for each in tiles) if tiles else "grouped"
    return ",".join(map(str, tiles[:5])) + " tma" * tiles.tma


def rank(case: str, compiled: list[Job]) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    for tokens in TUNED.get(case, CHECKED_TOKENS):
        x = routed_tokens(tokens, *layer(case))
        wanted, (measure, floor) = expected(case, x), timer(case, tokens)
        best: dict[str, Any] = {}
        for gemm in FIELDS:
            times, failures = {}, []
            for tiles in (job[3] for job in compiled if job[:3] == (case, tokens, gemm)):
                try:
                    if (error := relative_error(run(case, x, {**best, gemm: tiles}), wanted)) < tolerance(
                        case
                    ):
                        times[tiles] = measure({**best, gemm: tiles})
                    else:
                        failures.append(f"{label(tiles)} WRONG by {error:.3f}")
                except Exception as problem:
                    failures.append(f"{label(tiles)} {type(problem).__name__}")
            ranked = sorted(times, key=times.__getitem__)
            best |= {gemm: ranked[0]} if ranked else {}
            cells = [f"{label(tiles)} {times[tiles]:.1f}" for tiles in ranked] + failures
            if cells:
                print(f"{case} {tokens} {gemm} (floor {floor:.1f}):", " | ".join(cells), flush=True)


def compile_one(job: tuple) -> tuple:
    case, tokens, *change = job
    try:
        x = torch.randn(tokens, SHAPES[case.partition(":")[0]].hidden, dtype=BF16, device="cuda")
        run(case, x, dict([change]) if change else {})
    except Exception:
        pass  # It fails again when it is measured, and is reported there.
    return job


def compile_all(jobs: list, seconds: float) -> list:
    """Those that were compiled in time, on all cores."""
    start, done = time.monotonic(), []
    with multiprocessing.get_context("fork").Pool(min(16, multiprocessing.cpu_count())) as pool:
        results = pool.imap_unordered(compile_one, jobs)
        try:
            for _ in jobs:
                done.append(results.next(max(0, start + seconds - time.monotonic())))
        except multiprocessing.TimeoutError:
            pass
    print(f"compiled {len(done)} of {len(jobs)} in {time.monotonic() - start:.0f} s", flush=True)
    return done


def in_children(work: Callable[[str], None], cases: list[str], seconds: float) -> bool:
    """Each case has its own process, so that a crash loses little. Returns whether all succeeded."""
    end, codes = time.monotonic() + seconds, []
    for case in cases:
        child = multiprocessing.get_context("fork").Process(target=work, args=(case,))
        child.start()
        child.join(max(0, end - time.monotonic()))
        child.kill()
        codes.append(child.exitcode)
    return all(code == 0 for code in codes)


def main(what: str = "check", *cases: str) -> bool:
    if what == "check":
        names = list(cases or CHECKED)
        compile_all(list(product(names, CHECKED_TOKENS)), 600)
        return in_children(check, names, 600)
    names, start = list(cases or TUNED), time.monotonic()
    jobs = [
        (case, tokens, gemm, tiles)
        for case in names
        for tokens, gemm in product(TUNED.get(case, CHECKED_TOKENS), FIELDS)
        for tiles in candidates(case, tokens, gemm)
    ]
    compiled = compile_all(jobs, 0.6 * float(what))
    return in_children(partial(rank, compiled=compiled), names, start + float(what) - time.monotonic())


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
