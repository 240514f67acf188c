"""Paths as users type them, small JSON files, and the headers of weight files. No torch."""

import json
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError

LFS_POINTER = b"version https://git-lfs"
"""How a file starts that Git LFS has not fetched."""


def expand_path(path: str | Path) -> Path:
    """The path with a leading `~` or `~user` expanded, or an InputError if that has no home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        start = Path(path).parts[0]
        raise InputError(
            f"{path}: this machine has no home folder for {start}; "
            f"write the path in full, or as ./{start} if that is a folder's name"
        ) from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """The object in a JSON file. A missing file that is not `required` reads as an empty object."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise InputError(f"{path}: no such file") from None
        return {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path}: its JSON is nested too deeply to be read") from None
    except ValueError as error:  # Advice for programmers follows a semicolon.
        raise InputError(f"{path}: not valid JSON: {str(error).partition(';')[0]}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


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
