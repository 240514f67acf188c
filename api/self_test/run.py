"""Running the checks, each in a process of its own, so that a kernel that crashes costs one row."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from llmctl.api.self_test.cases import CASES, Result
from llmctl.api.self_test.engines import check_engine
from llmctl.api.self_test.kernels import check_kernels
from llmctl.api.self_test.sampling import check_sampling
from llmctl.runtime.host import machine
from llmctl.runtime.host.progress import progress

Check = Callable[[Path], Result]
"""It gets a folder that does not exist yet."""
GPU_BYTES_EACH = 2**31
"""Generously, for a process with a CUDA context."""


def self_test() -> list[Result]:
    """Downloads nothing, and leaves nothing behind but Triton's kernels."""
    count = torch.cuda.device_count()
    room = min((torch.cuda.mem_get_info(index)[0] // GPU_BYTES_EACH for index in range(count)), default=2)
    checks, together = dict(_checks(count)), dict(_checks_of_all_gpus(count))
    with progress("Testing", len(checks) + len(together)) as advance:

        def run(name: str, check: Check | str) -> Result:
            result = _run(name, check)
            advance(1)
            return result

        with ThreadPoolExecutor(max(1, min(room, os.cpu_count() or 1))) as pool:
            results = list(pool.map(run, checks, checks.values()))
        return results + list(map(run, together, together.values()))


def _checks(count: int) -> Iterator[tuple[str, Check | str]]:
    """Each check's name, and the check or why it is skipped. Kernels run once on each model of GPU."""
    if not count:
        yield "kernels", "PyTorch sees no GPU"
    for name, index in {torch.cuda.get_device_name(index): index for index in range(count)}.items():
        major, minor = torch.cuda.get_device_capability(index)
        dtype = torch.bfloat16 if major >= 8 else torch.float16
        for case in CASES:
            check = partial(_on_gpu, index, check_kernels, case, dtype=dtype)
            yield (
                f"{name}: {case.name}",
                check if 10 * major + minor >= case.oldest else f"it needs sm{case.oldest}",
            )
        yield f"{name}: sampling", partial(_on_gpu, index, check_sampling)
    yield from _back_ends("", 1, count)


def _checks_of_all_gpus(count: int) -> Iterator[tuple[str, Check | str]]:
    return _back_ends(f" on {count} GPUs", count, count) if count > 1 else iter(())


def _back_ends(where: str, ranks: int, gpus: int) -> Iterator[tuple[str, Check | str]]:
    yield f"torch back end{where}", partial(check_engine, backend="torch", ranks=ranks)
    check = partial(check_engine, backend="tensorrt", ranks=ranks, build_only=not gpus)
    installed = any(map(machine.version_of, (machine.RTX, machine.FULL)))
    yield f"tensorrt back end{where}", check if installed else "TensorRT is not installed"


def _run(name: str, check: Check | str) -> Result:
    if isinstance(check, str):
        return Result(name, "skipped", check)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_in_child, check, Path(folder)).result()._replace(check=name)
        except Exception as error:  # Whatever went wrong is this check's result.
            return Result(name, "FAILED", f"{type(error).__name__}: {str(error).strip()[-400:]}")


def _in_child(check: Check, folder: Path) -> Result:
    os.environ["LLMCTL_HOME"] = str(folder / "home")
    logging.getLogger("llmctl").setLevel(logging.ERROR)
    with torch.no_grad():
        return check(folder / "work")


def _on_gpu(index: int, check: Callable[..., Result], *arguments: object, **options: object) -> Result:
    torch.cuda.set_device(index)
    return check(*arguments, torch.device("cuda", index), **options)
