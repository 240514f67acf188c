"""Where each GEMM's factors lie in a row of the adapter pool. Stored plans hold these offsets."""

from itertools import accumulate

from llmctl.runtime.checkpoint.blocks.base import LayerSpec


def offsets(layer: LayerSpec) -> dict[str, int]:
    """Where each GEMM that adapters may target starts. It holds its matrices' A, then their B."""
    sizes = _sizes(layer)
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def row_length(layer: LayerSpec) -> int:
    return sum(_sizes(layer).values())


def _sizes(layer: LayerSpec) -> dict[str, int]:
    return {
        key: len(gemm.widths) * gemm.depth + sum(gemm.widths.values())
        for key, gemm in layer.gemms.items()
        if gemm.adaptable
    }
