"""How many bytes a model's weights take, from its block specs and its declared format alone."""

from collections import Counter
from typing import NamedTuple

from llmctl.runtime.checkpoint.blocks.base import BlockSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.inventory import HEAD
from llmctl.runtime.host.integers import cdiv

SPAN = 128
"""On the device, a row of 4-bit weights is padded to a multiple of this."""
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
"""How many weights share a scale of one byte."""


class Matrix(NamedTuple):
    """The weights of a projection, or those of all of a layer's experts."""

    parameters: int
    depth: int
    algo: str = "none"
    group_size: int | None = None
    in_blocks: bool = False
    experts: ExpertsSpec | None = None

    def least_bytes(self, item_bytes: int) -> float:
        """What any engine has to hold. An INT4 group has a 16-bit scale."""
        if self.algo in ("none", "fp8"):
            return self.parameters * (1 if self.algo == "fp8" else item_bytes)
        scale = 1 / FP4_GROUPS[self.algo] if self.algo in FP4_GROUPS else 2 / (self.group_size or self.depth)
        return self.parameters * (0.5 + scale)

    def held_bytes(self, item_bytes: int, on_gpu: bool) -> float:
        """What llmctl holds. A CPU widens weights as it loads them, but for experts and FP8 blocks."""
        if self.in_blocks:
            return self.parameters
        if self.algo == "none" or not (on_gpu or self.experts):
            return self.parameters * (4 if self.algo == "fp8" else item_bytes)
        rows, padded = self.parameters / self.depth, cdiv(self.depth, SPAN) * SPAN
        if self.algo == "fp8":  # Experts have a float32 scale for each row.
            return self.parameters + (4 * rows if self.experts else 0)
        if self.algo in FP4_GROUPS:
            return rows * (padded * (0.5 + 1 / FP4_GROUPS[self.algo]) + 4)
        return rows * (padded / 2 + 2 * item_bytes * cdiv(self.depth, self.group_size or self.depth))


def layer_matrices(config: ModelConfig, storage: Storage | None) -> Counter[Matrix]:
    """Each distinct matrix of the layers, and how often it occurs."""
    return Counter(
        matrix
        for index, layer in enumerate(config.layers)
        for block in layer.blocks
        for matrix in _matrices(block, f"model.layers.{index}.", storage)
    )


def head_matrix(rows: int, config: ModelConfig, storage: Storage | None) -> Matrix:
    """So many rows of the head, which only a config that lists its modules may quantize."""
    own, size = storage and storage.of(HEAD), rows * config.hidden_size
    return Matrix(size, config.hidden_size, *((own.algo, own.group_size) if own else ()))


def weight_bytes(checkpoint: Checkpoint, item_bytes: int, *, on_gpu: bool) -> int:
    """What the `torch` back end holds on this rank. Norms and biases are too small to count."""
    config, rows = checkpoint.config, checkpoint.vocabulary_part("").rows
    table = (rows.stop - rows.start) * config.hidden_size * item_bytes
    matrices = layer_matrices(config, checkpoint.storage).items()
    layers = sum(count * matrix.held_bytes(item_bytes, on_gpu) for matrix, count in matrices)
    head = head_matrix(rows.stop - rows.start, config, checkpoint.storage).held_bytes(item_bytes, on_gpu)
    return round(layers + table + (0 if config.tied_embeddings else head))


def _matrices(block: BlockSpec, layer: str, storage: Storage | None) -> list[Matrix]:
    def stored(module: str) -> tuple[str, int | None, bool]:
        own = storage.of(layer + module) if storage else None
        return (own.algo, own.group_size, own.granularity == "block") if own else ("none", None, False)

    matrices = [
        Matrix(width * gemm.depth, gemm.depth, *stored(name))
        for gemm in block.gemms.values()
        for name, width in gemm.widths.items()
    ]
    if isinstance(block, ExpertsSpec):
        hidden, inner = block.hidden_size, block.intermediate_size
        size, module = block.num_experts * hidden * inner, f"{block.module}.experts".lstrip(".")
        matrices += [
            Matrix(block.num_experts * hidden, hidden),
            Matrix(2 * size, hidden, *stored(module), block),
            Matrix(size, inner, *stored(module), block),
        ]
    return matrices
