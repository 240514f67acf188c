"""Compile every kernel at every setting that a GPU would choose, with no GPU, and check its shared memory.

    python -m tools.other_gpus [sm75 sm80 ...] [--types auto float32] [--once]

The self-test's models run on CPU tensors that claim to be on that GPU, and each launch only compiles.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from llmctl.api.self_test import kernels, sampling
from llmctl.api.self_test.cases import CASES
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.kernels import common

SHARED_MEMORY = {75: 65_536, 80: 166_912, 86: 101_376, 89: 101_376, 100: 232_448, 120: 101_376}
"""The most bytes that a block may ask for, by compute capability."""
SETTINGS = ("num_warps", "num_stages", "ROWS", "COLUMNS", "KEYS", "STEP", "DIMS", "SLICES", "NVFP4")
CPU = torch.device("cpu")


class Variant(NamedTuple):
    kernel: str
    case: str
    shared: int
    seconds: float
    error: str = ""


def setting_of(kernel: JITFunction, arguments: dict[str, Any]) -> Any:
    """Its tiles and the types that it reads, without the model's shape."""
    types = {each.dtype for each in arguments.values() if isinstance(each, torch.Tensor)} - {torch.int32}
    return kernel, frozenset(types), *map(arguments.get, SETTINGS)


def variants(capability: int, types: list[str], *, once: bool, gluon_only: bool = False) -> Iterator[Variant]:
    found: dict[Any, Variant] = {}
    run, name, seen = JITFunction.run, "", set[Any]()

    def only_compile(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        setting = setting_of(kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | options)
        if (once and setting in seen) or (gluon_only and not kernel.is_gluon()):
            return
        seen.add(setting)
        start = time.process_time()
        try:
            compiled = run(kernel, *arguments, **{**options, "warmup": True})
            variant = Variant(kernel.__name__, name, compiled.metadata.shared, time.process_time() - start)
            found.setdefault(compiled.hash, variant)
        except Exception as error:
            found[kernel.__name__, name] = Variant(kernel.__name__, name, 0, 0, str(error).strip()[-300:])

    def product(
        x: torch.Tensor, weight: torch.Tensor, *rest: Any, out_dtype: torch.dtype, **_: Any
    ) -> torch.Tensor:
        return torch.zeros(len(x), weight.shape[1], dtype=out_dtype)

    def unpinned(*shape: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return torch.zeros(*shape, **options)

    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its kernels by device.
        get_current_stream=lambda device: 0,
    )
    driver.set_active(gpu)
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder, torch.no_grad():
        stack.enter_context(patch.object(JITFunction, "run", only_compile))
        stack.enter_context(patch.object(torch.Tensor, "is_cuda", True))
        stack.enter_context(patch.object(torch, "_scaled_mm", product))
        stack.enter_context(patch.object(common, "generation", lambda device: capability // 10))
        stack.enter_context(patch.object(torch, "empty", unpinned))
        stack.enter_context(patch.object(kernels.AdapterPool, "load"))
        for kind in types:
            dtype = getattr(torch, kind if kind != "auto" else "bfloat16" if capability >= 80 else "float16")
            for case in (case for case in CASES if case.oldest <= capability):
                name = f"{case.name}, {str(dtype).removeprefix('torch.')}"
                setup = kernels.setup_for(case, Path(folder, name), CPU, dtype)
                kernels.run_steps(GpuOps(dtype, CPU), setup, adapters=case.adapters)
        name = "sampling"
        sampling.check_sampling(Path(folder), CPU)
    yield from found.values()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="*", default=[f"sm{number}" for number in SHARED_MEMORY])
    parser.add_argument("--types", nargs="+", default=["auto"], help="`auto` is the target's 16-bit type")
    parser.add_argument("--once", action="store_true", help="compile a setting for only one model's shape")
    parser.add_argument("--all", action="store_true", help="list every variant, and not only the faults")
    args, faults = parser.parse_args(), 0
    for target in args.targets:
        limit, found = (
            SHARED_MEMORY[int(target[2:])],
            list(variants(int(target[2:]), args.types, once=args.once)),
        )
        for it in found:
            fault = it.error or (f"needs {it.shared:,} bytes of {limit:,}" if it.shared > limit else "")
            faults += bool(fault)
            if fault or args.all:
                print(
                    f"{target} {it.kernel} ({it.case}): {fault or f'{it.shared:,} bytes, {it.seconds:.1f} s'}"
                )
        print(
            f"{target}: {len(found)} variants of {' '.join(sorted({it.kernel for it in found}))}", flush=True
        )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
