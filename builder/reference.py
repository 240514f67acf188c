"""Computing references on the CPU, and how far from them a correct plan may be."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor

import torch

from llmctl.runtime.backends.streaming_ops import StreamingOps
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.inventory import EMBEDDING
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import Probes, logit_error, probe_setup
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.ops import Norm
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.text.tokenizer import load_tokenizer
from llmctl.runtime.weights.linear import Linear

TEXTS = ("The capital of France is Paris, and", "def add(a, b): return a", "Water boils at 100 degrees")
TOKENS_EACH = 8
NOISE = 2**-8
"""One rounding to bfloat16, relative."""
VALUES_AT_ONCE = 2**20
MARGIN, FLOOR = 2.0, 0.01
THREADS = min(os.cpu_count() or 1, 8)


class TwinOps(StreamingOps):
    """Runs a step whose second half repeats the first, with noise of a rounding's size in each GEMM and norm.

    FP8 turns such noise into whole steps of its coarse grid, so that two correct runs differ by an
    amount that depends on the model. The distance between the halves measures that amount.
    """

    def __init__(self, dtype: torch.dtype, pool: Executor, reader: WeightReader) -> None:
        super().__init__(dtype, reader)
        self._pool = pool
        self._generator = torch.Generator().manual_seed(0)

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        # A few rows of the weight at a time, so that their float32 copy never leaves the CPU's L2 cache.
        x, rows = linear.activations.rounded(x, torch.float32), max(1, VALUES_AT_ONCE // x.shape[1])
        strips = (linear.rows(slice(at, at + rows)) for at in range(0, linear.width, rows))
        y = torch.cat(list(self._pool.map(lambda strip: strip.dense() @ x.T, strips))).T
        y = (y if linear.bias is None else y + linear.bias).to(self.dtype).contiguous()
        return self._with_noise(y)

    def add_norm(
        self, x: torch.Tensor | None, residual: torch.Tensor, norm: Norm, scale: float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A plan may norm the sum before it is rounded."""
        total = residual.clone() if x is None else x + residual
        return super().add_norm(None, self._with_noise(total, NOISE / 2), norm, scale)

    def with_weights(self, plugin: LayerPlugin, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return self._with_noise(super().with_weights(plugin, x, *others))

    def _with_noise(self, y: torch.Tensor, size: float = NOISE) -> torch.Tensor:
        twin = y[len(y) // 2 :]
        twin.copy_(twin * (1 + size * torch.randn(twin.shape, generator=self._generator)))
        return y


def make_probes(
    checkpoint: Checkpoint, dtype: torch.dtype, limits: Limits, trust_remote_code: bool
) -> Probes:
    prompts, cpu = probe_prompts(checkpoint, limits, trust_remote_code), torch.device("cpu")
    with ThreadPoolExecutor(THREADS) as pool:
        reader = WeightReader(checkpoint, dtype, cpu, mapped=True)
        ops = TwinOps(dtype, pool, reader)
        ops.state = prompt_state(probe_setup(checkpoint, cpu, dtype, limits), prompts * 2)
        logits, twin = decode(ops, reader.model()).chunk(2)
    return Probes(prompts, logits.clone(), MARGIN * logit_error(twin, logits) + FLOOR)


def probe_prompts(checkpoint: Checkpoint, limits: Limits, trust_remote_code: bool) -> list[list[int]]:
    """Prompts that together fit one step."""
    tokenizer = load_tokenizer(checkpoint.folder, trust_remote_code)
    texts = TEXTS[: limits.max_batch_size]
    length = min(TOKENS_EACH, limits.max_seq_len, limits.max_num_tokens // len(texts))
    prompts = [tokenizer.encode(text) if tokenizer else list(text.encode()) for text in texts]
    own = checkpoint.vocabulary_part(EMBEDDING).rows
    return [[token % (own.stop - own.start) for token in prompt[:length]] for prompt in prompts]
