"""The sampling kernel's time on a GPU, with one program a row and with `spread_draws`.

python -m tools.draw_cost
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from llmctl.runtime.host.tuning import HOST
from llmctl.runtime.kernels.sampling import sample
from llmctl.runtime.scheduler.sampling import Sampling

SIZES = [*product([128_256], [1, 5, 32, 64, 256]), (248_320, 1)]
KINDS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 1": {"temperature": 1.0},
    "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}
CHECKS = 30


def compare(vocab: int, rows: int, options: dict[str, Any]) -> str:
    """The logits are in L2, as the head leaves them."""
    words = np.stack([Sampling(max_len=1, seeds=[], **options).settings(seed) for seed in range(rows)])
    settings = torch.from_numpy(words.view(np.int32)).view(rows, -1).cuda()
    inputs = [2 * torch.randn(rows, vocab, device="cuda", dtype=torch.bfloat16) for _ in range(CHECKS)]
    draws, times = [], []
    for HOST.spread_draws in (False, True):
        draws.append(torch.stack([sample(logits, settings) for logits in inputs]))
        times.append(1e3 * do_bench_cudagraph(partial(sample, inputs[0], settings), 2, return_mode="median"))
    return (
        f"{times[0]:6.1f} us, spread {times[1]:6.1f}, {'the same' if torch.equal(*draws) else 'OTHER'} draws"
    )


if __name__ == "__main__":
    for (vocab, rows), (name, options) in product(SIZES, KINDS.items()):
        print(f"{rows:3} x {vocab:,} {name:16} {compare(vocab, rows, options)}", flush=True)
