"""Which modules `quantization.exclude_modules` keeps in 16 bits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.experts import ROUTERS, SEPARATE, ExpertsSpec
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.inventory import EMBEDDING, HEAD
from llmctl.runtime.checkpoint.module_patterns import QUANTIZED, matcher

KEY = "quantization.exclude_modules"


class Unit(NamedTuple):
    """What is quantized all or not at all: the projections of one GEMM, or the experts of one layer."""

    members: dict[str, list[str]]
    """The matrices, each with all the names by which a pattern may find it."""
    modules: list[str]
    """The fewest names that cover it."""
    depths: set[int]
    widths: set[int]


def excluded_modules(patterns: Sequence[str], model: ModelConfig) -> list[str]:
    """Refuses a pattern that names nothing, and one that splits a unit."""
    if not patterns:
        return []
    units = list(_units(model))
    names = [name for unit in units for spellings in unit.members.values() for name in spellings]
    for pattern in patterns:
        own = model.own_name(pattern)  # None for a vision tower's.
        if own is not None and not any(map(matcher((own,)), [*_never_quantized(model), *names])):
            raise InputError(f"{KEY}: {pattern!r} matches no projection; they have names like {names[0]}")
    excluded = [unit for unit in units if _is_excluded(unit, patterns, model)]
    if len(excluded) == len(units):
        raise InputError(f"{KEY} leaves nothing to quantize; use algo: none")
    return [module for unit in excluded for module in unit.modules]


def quantized_units(patterns: Sequence[str], model: ModelConfig) -> list[Unit]:
    return [unit for unit in _units(model) if not (patterns and _is_excluded(unit, patterns, model))]


def own_patterns(patterns: Sequence[str], model: ModelConfig) -> tuple[str, ...]:
    """Without the prefix that a checkpoint with a vision tower gives its text model."""
    return tuple(filter(None, map(model.own_name, patterns)))


def _is_excluded(unit: Unit, patterns: Sequence[str], model: ModelConfig) -> bool:
    matches = matcher(own_patterns(patterns, model))
    found = {any(map(matches, spellings)): name for name, spellings in reversed(unit.members.items())}
    if len(found) > 1:
        raise InputError(
            f"{KEY} names {found[True]} but not {found[False]}, and they run together; "
            f"exclude all of {', '.join(unit.modules)}, or none"
        )
    return True in found


def _units(model: ModelConfig) -> Iterator[Unit]:
    for index, layer in enumerate(model.layers):
        prefix, experts = f"model.layers.{index}", layer.feed_forward
        for gemm in layer.gemms.values():
            names = [f"{prefix}.{name}" for name in gemm.widths]
            if names[0].endswith(QUANTIZED):
                widths = {width for _, width in gemm.projections}
                yield Unit({name: [name] for name in names}, names, {gemm.depth}, widths)
        if isinstance(experts, ExpertsSpec):
            module, sizes = (
                f"{experts.module_in(index)}.experts",
                {experts.hidden_size, experts.intermediate_size},
            )
            members = {
                f"{module}.{expert}.{spellings[0]}": [
                    f"{parent}.experts.{expert}.{name}"
                    for parent in {experts.module_in(index), f"{prefix}.mlp" if experts.module else prefix}
                    for name in spellings
                ]
                for expert in range(experts.num_experts)
                for spellings in zip(*SEPARATE, strict=True)
            }
            yield Unit(members, [module], sizes, sizes)


def _never_quantized(model: ModelConfig) -> Iterator[str]:
    """Lists that were written for other programs name these, which is harmless."""
    yield from (HEAD, EMBEDDING)
    for index, layer in enumerate(model.layers):
        names = [
            name for gemm in layer.gemms.values() for name in gemm.widths if not name.endswith(QUANTIZED)
        ]
        if isinstance(layer.feed_forward, ExpertsSpec):
            yield from (f"{layer.feed_forward.module_in(index)}.{router}" for router in ROUTERS)
        yield from (f"model.layers.{index}.{name}" for name in names)
