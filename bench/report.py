"""A report: one JSON object that holds a result and all that it depends on."""

from __future__ import annotations

import logging
import os
import platform
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host.files import expand_path, read_json, replacing
from llmctl.runtime.host.machine import version_of

if TYPE_CHECKING:
    from llmctl.recipes.schema import Recipe
    from llmctl.runtime.executor.inproc_client import InprocClient

logger = logging.getLogger(__name__)

Report = dict[str, Any]

FORMAT_VERSION = 1
LATENCIES = ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms")
STATISTICS = ("mean", "p50", "p90", "p99", "min", "p25", "p75", "p95", "max")

_PACKAGES = ("llmctl", "torch", "triton", "transformers", "tensorrt-rtx", "tensorrt")


def report_head(kind: str) -> Report:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"format_version": FORMAT_VERSION, "kind": kind, "created": created}


def new_report(kind: str, executor: InprocClient, recipe: Recipe | None) -> Report:
    """What is being measured, and on what."""
    import torch

    setup, checkpoint = executor.setup, executor.setup.checkpoint
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    versions.update((package, version_of(package)) for package in _PACKAGES)
    return {
        **report_head(kind),
        "model": recipe.model if recipe else str(checkpoint.folder),
        "weights": "pretrained" if checkpoint.random_seed is None else "random",
        "quantization": checkpoint.algo,
        "dtype": str(setup.dtype).removeprefix("torch."),
        "cache_dtype": str(executor.cache_dtype).removeprefix("torch."),
        "backend": executor.backend_name,
        "device": executor.device_name,
        "tensor_parallel_size": setup.num_ranks,
        "versions": {package: version for package, version in versions.items() if version},
        "recipe": recipe.to_dict() if recipe else None,
    }


@contextmanager
def extra(report: Report, name: str) -> Iterator[None]:
    """Around what follows the timed run. A failure is noted under `failed`, so that the result is kept."""
    try:
        yield
    except (LlmctlError, RuntimeError) as error:
        logger.warning("The %s failed: %s", name, error, exc_info=logger.isEnabledFor(logging.DEBUG))
        report.setdefault("failed", {})[name] = str(error)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested objects as dotted names, such as `ttft_ms.p99`. Lists are left out."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        elif not isinstance(value, list):
            flat[prefix + name] = value
    return flat


def read_report(path: Path) -> Report:
    report = read_json(expand_path(path))
    version = report.get("format_version")
    if type(version) is not int or report.get("kind") not in ("bench", "eval"):
        raise InputError(f"{path} is not a report; write one with `llmctl bench --report FILE.json`")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this llmctl reads {FORMAT_VERSION}; upgrade it"
        )
    return report


def require_writable(path: Path) -> None:
    """Say before the work, not after it, that a result can't be saved."""
    target = Path(os.path.realpath(path))
    try:
        if stat.S_ISDIR(target.stat().st_mode):
            raise InputError(f"{path} is a folder; name a file to write")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise _unwritable(path, error) from None
    folder = next(parent for parent in target.parents if parent.exists())
    if not _is_special(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path} can't be written, since {folder} is not a writable folder")


def write_whole(path: Path, data: bytes) -> None:
    """An earlier file of this name stays whole until the new one is."""
    try:
        with nullcontext(path) if _is_special(path) else replacing(path) as target:
            target.write_bytes(data)
    except OSError as error:
        raise _unwritable(path, error) from None


def _is_special(path: Path) -> bool:
    """A device or a pipe, such as /dev/null, is written to and never replaced."""
    return path.exists() and not path.is_file()


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} could not be written: {error.strerror}; choose another place for it")
