"""Reading a model folder's small JSON files, and the headers of its weights, without importing torch."""

import json
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError

LFS_POINTER = b"version https://git-lfs"
"""How a file starts that Git LFS has not fetched."""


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
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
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
