"""Flags that belong together are declared once, as a dataclass, which a command takes as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def ungrouped(command: Command) -> Command:
    """The command as Typer needs it: each dataclass parameter is replaced by that class's fields."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        grouped = {
            name: parameters[name].annotation(**{field: flags.pop(field) for field in fields})
            for name, fields in groups.items()
        }
        command(**grouped, **flags)

    flat = [each for name, own in parameters.items() for each in groups.get(name, {name: own}).values()]
    return with_parameters(run, [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in flat])


def with_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Have Typer see these parameters in a function that takes `**keywords`."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command
