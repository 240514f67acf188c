"""Gluon's two loads into shared memory. Triton 3.8 renamed them, and 3.9 dropped the old name."""

from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

_NAME = "async_load" if hasattr(tma, "async_load") else "async_copy_global_to_shared"

tma_load = getattr(tma, _NAME)
async_load = getattr(async_copy, _NAME)
