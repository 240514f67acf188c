"""What every format declares about how its weights are stored."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.module_patterns import QUANTIZED, matcher
from llmctl.runtime.host.integers import cdiv


@dataclass(frozen=True)
class Storage:
    """What a checkpoint's config says of its quantized projections. A format may add fields."""

    OWN_TENSORS: ClassVar[tuple[str, ...]] = ()
    """What a projection stores under names that checkpoint/inventory.py would otherwise refuse."""

    method: str
    """The format's key in the registry."""
    algo: str
    group_size: int | None = None
    """How many inputs share the scale of four-bit weights. None is all of them."""
    granularity: str | None = field(default=None, kw_only=True)
    """What shares the scale of an FP8 weight: its `tensor`, its `channel` or its `block`."""
    excluded: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    """Patterns of the modules that the config says are not quantized."""

    def describe(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {key: value for key, value in values.items() if value is not None}

    def of(self, module: str) -> "Storage | None":
        """How a projection, or a layer's `experts`, should be stored. None if it should not be quantized.

        It serves where there are no tensors to look at: for estimates, and for random weights.
        """
        is_usual = module.endswith((*QUANTIZED, "experts"))
        return self if is_usual and not matcher(self.excluded)(module) else None

    @property
    def not_for_experts(self) -> str | None:
        """What to call this variant, if the experts' kernels can't run it."""
        return None

    def renamed(self, own_name: Callable[[str], str | None]) -> Self:
        """With the modules that the config names called as llmctl calls them."""
        return replace(self, excluded=tuple(filter(None, map(own_name, self.excluded))))

    def groups(self, inputs: int) -> int:
        return cdiv(inputs, self.group_size or inputs)


def declared_group_size(value: Any) -> int | None:
    if type(value) is not int or (value < 1 and value != -1):
        raise InputError(f"the quantization config's group_size is {value!r}, not a positive number or -1")
    return None if value == -1 else value


def gptqmodel_variants(config: dict[str, Any]) -> list[tuple[Any, str]]:
    """What GPTQModel can add to a GPTQ or an AWQ checkpoint: whether it has, and words to refuse it by."""
    words = str(config.get("pack_dtype") or "int32").removeprefix("torch.")
    changed = {key for rule in (config.get("dynamic") or {}).values() for key in rule or ()}
    return [
        (words != "int32", f"packed into {words}"),
        (changed & {"bits", "group_size"}, "with `dynamic` bits or group sizes for some modules"),
        (config.get("adapter") or "adapter" in changed, "with a built-in adapter (EoRA)"),
        (config.get("rotation"), "with a rotation"),
    ]
