"""What every format declares about how its weights are stored."""

from dataclasses import dataclass
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.integers import cdiv


@dataclass(frozen=True)
class Storage:
    """What a checkpoint's config says of its quantized projections. A format may add fields."""

    method: str
    """The format's key in the registry."""
    algo: str
    group_size: int | None = None
    """How many inputs share an INT4 scale. None is all of them."""

    def describe(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def groups(self, inputs: int) -> int:
        return cdiv(inputs, self.group_size or inputs)


def declared_group_size(value: Any) -> int | None:
    if type(value) is not int or (value < 1 and value != -1):
        raise InputError(f"the quantization config's group_size is {value!r}, not a positive number or -1")
    return None if value == -1 else value
