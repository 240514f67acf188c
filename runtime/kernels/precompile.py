"""Filling Triton's cache on all cores. Left alone, Triton compiles each kernel when it is first launched."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

from llmctl import __version__

logger = logging.getLogger(__name__)

_UNINITIALIZED = {torch.empty, torch.empty_like, torch.Tensor.new_empty}


@triton.jit
def _nothing():
    pass


def wake_triton(device: torch.device) -> None:
    """Before its first kernel, Triton hashes its own library, loads its driver and asks for its assembler."""
    with torch.cuda.device(device):
        _nothing.warmup(grid=(1,))


def precompile(work: Callable[[], None], name: str, device: torch.device) -> None:
    """Do a dry run of `work`, in which kernels that Triton has not loaded are compiled and not launched.

    This only saves time: a kernel that it misses, or that fails, is compiled by its real launch. It is
    skipped if the cache has seen work of this `name`.
    """
    key = sha256(f"{__version__} {triton.__version__} {name}".encode()).hexdigest()[:32]
    marker = Path(triton.knobs.cache.dir, f"llmctl-{key}")
    if marker.exists() or triton.knobs.runtime.jit_cache_hook:
        return
    thread, seen = threading.get_ident(), set[tuple[int, str]]()

    def divert(*, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        if threading.get_ident() != thread:  # Another engine's step.
            return False
        if (variant := (id(fn.jit_function), key)) not in seen:
            seen.add(variant)
            pool.submit(_compile, fn.jit_function, compile, device)
        return True

    with ThreadPoolExecutor(thread_name_prefix="llmctl-compile") as pool, _Zeros():
        triton.knobs.runtime.jit_cache_hook = divert
        try:
            work()
        except Exception as error:  # Triton can't describe every launch to a hook.
            logger.debug("The dry run ended early: %r", error)
        finally:
            triton.knobs.runtime.jit_cache_hook = None
    with contextlib.suppress(OSError):
        marker.touch()


def _compile(kernel: triton.JITFunction, launch: dict[str, Any], device: torch.device) -> None:
    options = json.loads(launch["specialization_data"])["options"]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    source = kernel.ASTSource(kernel, launch["signature"], launch["constants"], launch["configs"][0])
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        triton.compile(source, options=options)[1, 1, 1]  # Asking for its launcher compiles that too.


class _Zeros(TorchFunctionMode):
    """What a skipped kernel should have written is then zeros, which are safe to use as indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result.zero_() if function in _UNINITIALIZED else result
