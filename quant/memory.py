"""Doing work in smaller passes when the device runs out of memory."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from llmctl.runtime.backends.device import is_out_of_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")


def shrinking(size: int, work: Callable[[int], T], least: int = 1) -> T:
    """`work(size)`, begun again with half the size each time that memory runs out.

    The result of `work` must depend neither on the size nor on how far an earlier attempt got.
    """
    while True:
        try:
            return work(size)
        except Exception as error:
            if size <= least or not is_out_of_memory(error):
                raise
        release_memory()  # Only here, since the traceback held the attempt's tensors.
        size = max(least, size // 2)
        logger.info("Memory ran out, so this step starts again with smaller passes")


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
