"""Check and time kernel settings at the Llama-3.1-8B shapes, for runtime/kernels/tuning/.

    python -m tools.tune_kernels [decode prefill gemms overlap small]

Candidates are compiled in parallel first. Each group then runs in its own process, so a crash loses little.
T/s is terabytes a second where memory is the limit, and teraflops where arithmetic is.
"""

import multiprocessing
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import chain, product
from typing import Any, NamedTuple

import torch

from llmctl.runtime.backends import plain_ops
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.executor.sampler import sample, sample_reference
from llmctl.runtime.kernels import attention
from llmctl.runtime.kernels.activation import swiglu
from llmctl.runtime.kernels.linear import linear
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.tuning.attention import DecodeTiles, PrefillTiles, decode_tiles
from llmctl.runtime.kernels.tuning.linear import LINEAR_TIERS, LinearTiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from tests.kernel_cases import (
    attention_case,
    poisoned_output,
    random_tensor,
    relative_error,
    sampling_settings,
)

DEVICE, BF16 = "cuda", torch.bfloat16
OP = PagedAttention(0, 32, 8, 128, output_scale=0.01)
GEMMS = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}


class Trial(NamedTuple):
    run: Callable[[], Any]
    amount: float
    """Bytes or operations in one call of `run`."""
    error: float = 0.0
    calls: int = 1


Candidates = Iterator[tuple[str, Any, Callable[[], Trial]]]
tensor = cache(
    lambda shape, dtype, copy=0: random_tensor(shape, dtype, DEVICE, 16.0 if dtype == FP8 else 1.0)
)


@cache
def step(decodes: tuple[int, ...], chunks: tuple[tuple[int, int], ...], span: int) -> tuple[Any, ...]:
    qkv, state = attention_case(OP, decodes, chunks, span=span, dtype=BF16, cache_dtype=FP8, device=DEVICE)
    expected = poisoned_output(OP, qkv)
    OP.reference(expected, qkv, *state._replace(cache=state.cache.clone()))
    attention.rotate_and_cache(OP, qkv, state)
    return qkv, state, expected


def attention_trial(decodes: tuple[int, ...], chunks: tuple[tuple[int, int], ...], tiles: Any) -> Trial:
    qkv, state, expected = step(decodes, chunks, tiles.rows // 4 if chunks else 1)
    out = poisoned_output(OP, qkv)
    run = partial(attention.attend_spans if chunks else attention.attend_decodes, OP, out, qkv, state, tiles)
    run()
    amount = sum(decodes) * 2048 + sum((cached + new / 2) * new * 4 * 4096 for cached, new in chunks)
    return Trial(run, amount, relative_error(out, expected))


def linear_trial(name: str, count: int, tiles: LinearTiles | None) -> Trial:
    """A norm, then the GEMM, as in a layer. Copies of the weights keep them out of the L2 cache."""
    width, depth = GEMMS[name]
    x, scale = tensor((count, depth), FP8), tensor((1,), torch.float32).fill_(0.008)
    weights = [tensor((width, depth), FP8, copy) for copy in range(8 if count <= 512 else 2)]
    residual, gain = tensor((min(count, 256), 4096), BF16), tensor((4096,), BF16)

    def cublas(weight: torch.Tensor) -> torch.Tensor:
        y = torch._scaled_mm(x, weight.T, scale, scale, out_dtype=BF16, use_fast_accum=True)
        return swiglu(y, (1.0, 1.0), 0.05) if name == "gate_up" else y

    def ours(weight: torch.Tensor) -> torch.Tensor:
        scales, dtype = ((6.4e-5, 6.4e-5 / 0.05), FP8) if name == "gate_up" else ((6.4e-5,), BF16)
        return linear(x, weight, scales, dtype, tiles) if tiles else cublas(weight)

    def run() -> None:
        for weight in weights:
            add_norm(None, residual, gain, 1e-5, 0.1)
            ours(weight)

    amount = width * depth * (1 if count <= 128 else 2 * count)
    return Trial(run, amount, relative_error(ours(weights[0]), cublas(weights[0])), len(weights))


def decode(quick: bool) -> Candidates:
    loads = {"256x2048": (2048,) * 256, "2048x192": tuple(range(128, 256)) * 16, "16x2048": (2048,) * 16}
    for (name, lengths), *setting in product(loads.items(), (32, 64), (2, 4), (3, 5), (1, 2)):
        tiles = DecodeTiles(*setting)
        yield f"decode {name}", tiles, partial(attention_trial, (70,) if quick else lengths, (), tiles)


def prefill(quick: bool) -> Candidates:
    loads = {"4x2048": ((0, 2048),) * 4, "48x128": ((0, 128),) * 48, "2x1024+1024": ((1024, 1024),) * 2}
    settings = [(128, 64, 8, 2, 128), (128, 32, 8, 3, 128), (128, 128, 8, 3), (256, 64, 16, 3)]
    for (name, chunks), setting in product(loads.items(), settings):
        tiles = PrefillTiles(*setting)
        yield f"prefill {name}", tiles, partial(attention_trial, (), ((3, 70),) if quick else chunks, tiles)


def gemms(quick: bool) -> Candidates:
    """Every shipped setting that suits the number of rows, against cuBLASLt (None)."""
    settings = dict.fromkeys(chain(*LINEAR_TIERS.values()))
    for name, count, tiles in product(GEMMS, (1, 64, 128, 256, 512, 8192), settings):
        if tiles is None or min(count, 512) // 4 <= tiles.rows <= max(count, 64):
            yield f"{name} {count}", tiles, partial(linear_trial, name, count, tiles)


def overlap(quick: bool) -> Candidates:
    """Would two half-batches on two streams hide one's attention under the other's GEMMs?"""
    side = cache(torch.cuda.Stream)

    def layer(halves: int, streams: int, decodes: int, tokens: int) -> Trial:
        tiles = decode_tiles(torch.device(DEVICE), BF16, decodes * 8)
        attend = attention_trial((70,) if quick else (1500,) * (decodes // halves), (), tiles).run
        ops, rows = GpuOps(BF16, torch.device(DEVICE)), tokens // halves
        linears = [
            Fp8Linear(name, tensor(shape, FP8), None, 0.01, 0.01, (1, 1)) for name, shape in GEMMS.items()
        ]

        def run() -> None:
            for _ in range(halves):
                main = torch.cuda.current_stream()
                other = side() if streams == 2 else main
                other.wait_stream(main)
                with torch.cuda.stream(other):
                    attend()
                for each in linears:
                    x = tensor((rows, each.weight.shape[1]), FP8)
                    ops.gated_linear(x, each, 0.05) if each.name == "gate_up" else ops.linear(x, each)
                main.wait_stream(other)

        return Trial(run, decodes * 1500 * 2048)

    for tokens, (halves, streams) in product((512, 1024), [(1, 1), (2, 1), (2, 2)]):
        load, setting = f"layer with 512 decodes in {tokens} tokens", f"{halves} parts on {streams} streams"
        yield load, setting, partial(layer, halves, streams, 512, tokens)


def small(quick: bool) -> Candidates:
    def sampling(rows: int, **options: Any) -> Trial:
        logits = tensor((rows, 128256), BF16)
        settings = sampling_settings([SamplingParams(**options)] * rows, 128256, DEVICE)
        wrong = sample(logits, settings)[:16, 0] != sample_reference(logits[:16], settings[:16])[:, 0]
        return Trial(partial(sample, logits, settings), logits.nbytes, wrong.float().mean().item())

    def norm(rows: int) -> Trial:
        inputs = (tensor((rows, 4096), BF16), tensor((rows, 4096), BF16, 1), tensor((4096,), BF16), 1e-5, 0.1)
        expected = plain_ops.add_norm(*inputs)[0]
        return Trial(
            partial(add_norm, *inputs), rows * 4096 * 7, relative_error(add_norm(*inputs)[0], expected)
        )

    def activation(rows: int) -> Trial:
        inputs = (tensor((rows, 28672), BF16), (1.5, 1.0), 0.1)
        error = relative_error(swiglu(*inputs), plain_ops.swiglu(*inputs))
        return Trial(partial(swiglu, *inputs), rows * 14336 * 5, error)

    def rope(rows: int) -> Trial:
        qkv, state, _ = step((), ((0, min(rows, 2048)),) * max(1, rows // 2048), 32)
        return Trial(partial(attention.rotate_and_cache, OP, qkv, state), rows * 26 * 1024)

    for rows, options in product(
        (1, 256), [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"temperature": 1}]
    ):
        yield f"sample {rows}", options, partial(sampling, rows, **options)
    for rows, trial in product((1, 256, 8192), (norm, activation, rope)):
        yield f"elementwise {rows}", trial.__name__, partial(trial, rows)


GROUPS = {group.__name__: group for group in (decode, prefill, gemms, overlap, small)}


def microseconds(run: Callable[[], Any]) -> float:
    """The time of one call, over at least 20 ms of graph replays."""
    run()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(4):
        run()
    graph.capture_end()

    def replay(times: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / times

    return replay(min(200, int(20 / replay(2)) + 1)) * 1000 / 4


def measure(group: str) -> None:
    results = defaultdict(list)
    torch.cuda.set_stream(torch.cuda.Stream())
    for load, setting, prepare in GROUPS[group](False):
        try:
            trial = prepare()
            time = microseconds(trial.run) / trial.calls
            rate = trial.amount / time / 1e6
            results[load].append((time, f"{rate:8.2f} T/s  error {trial.error:.4f}  {setting}"))
        except Exception as error:
            results[load].append((float("inf"), f"{setting}: {str(error)[-120:]!r}"))
    for load, rows in results.items():
        print(f"== {load}", *(f"{time:9.1f} us {text}" for time, text in sorted(rows)), sep="\n", flush=True)


def compile_one(group: str, index: int) -> None:
    list(GROUPS[group](True))[index][2]()


def main(groups: list[str]) -> None:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for group in groups:
            distinct = {
                (load.split()[0], str(setting)): i for i, (load, setting, _) in enumerate(GROUPS[group](True))
            }
            for index in distinct.values():
                pool.submit(compile_one, group, index)
    for group in groups:
        subprocess.run(
            [sys.executable, "-c", f"from {__spec__.name} import measure; measure({group!r})"], check=False
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(GROUPS))
