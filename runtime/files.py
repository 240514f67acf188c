"""Reading the small JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError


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
