"""Check and time attention's settings, for runtime/kernels/tuning/attention.py.

python -m tools.tune_attention [decode prefill rope]
"""

from functools import cache, partial
from itertools import product
from typing import Any

from llmctl.runtime.kernels import attention
from llmctl.runtime.kernels.tuning.attention import DecodeTiles, PrefillTiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import (
    attention_case,
    poisoned_output,
    relative_error,
)
from tools.trials import BF16, DEVICE, Candidates, Trial, main

OP = PagedAttention(0, 32, 8, 128, output_scale=0.01)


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


def rope(quick: bool) -> Candidates:
    def trial(rows: int) -> Trial:
        qkv, state, _ = step((), ((0, min(rows, 2048)),) * max(1, rows // 2048), 32)
        return Trial(partial(attention.rotate_and_cache, OP, qkv, state), rows * 26 * 1024)

    for rows in (1, 256, 8192):
        yield f"rope {rows}", "", partial(trial, rows)


if __name__ == "__main__":
    main(__spec__.name, ["decode", "prefill", "rope"])
