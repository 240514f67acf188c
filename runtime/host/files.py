"""Paths as users type them, writing a file whole, small JSON files, and the headers of weight files."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError

LFS_POINTER = b"version https://git-lfs"
"""How a file starts that Git LFS has not fetched."""
MAX_JSON_DEPTH = 64
MAX_JSON_DIGITS = 300
"""Any integer of this length still converts to a float."""


def expand_path(path: str | os.PathLike[str]) -> Path:
    """The path with a leading `~` or `~user` expanded, or an InputError if that has no home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        start = Path(path).parts[0]
        raise InputError(
            f"{path}: this machine has no home folder for {start}; "
            f"write the path in full, or as ./{start} if that is a folder's name"
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` if the block ends without an error.

    A reader sees the earlier file or the new one, never a part. A link is written through.
    """
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".llmctl-{os.urandom(8).hex()}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """The object in a JSON file. A missing file that is not `required` reads as an empty object."""
    try:
        value = json.loads(path.read_bytes(), parse_int=_integer)
        _check_depth(value)
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"{path} is a link to {path.readlink()}, which does not exist") from None
        if required:
            raise InputError(f"{path}: no such file") from None
        return {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path}: its JSON is nested too deeply: over {MAX_JSON_DEPTH} levels") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


def _integer(digits: str) -> int:
    if len(digits) > MAX_JSON_DIGITS:
        raise ValueError(f"a number has {len(digits):,} digits, and the limit is {MAX_JSON_DIGITS}")
    return int(digits)


def _check_depth(value: Any) -> None:
    """The parser takes deeper values than the code that later copies or prints them."""
    level = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        items = (item for parent in level for item in (parent.values() if type(parent) is dict else parent))
        level = [item for item in items if type(item) in (dict, list)]
    if level:
        raise RecursionError


def refuse_lfs_pointer(weights: Path) -> None:
    with weights.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{weights} is a Git LFS pointer, not weights; run `git lfs pull`")


def tensor_names(weights: Path) -> list[str]:
    """The tensors of a safetensors file, whose header is checked against its size."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(weights, "np") as file:
            return list(file.keys())
    except SafetensorError as error:
        refuse_lfs_pointer(weights)
        raise InputError(f"{weights} is damaged ({error}); fetch it again") from None
