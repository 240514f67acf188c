"""A user's own plugins: the files that LLMCTL_PLUGINS lists, and where a recipe places them.

Recipes and engines only name plugins. Code is loaded from the environment alone, so that opening
someone's engine never runs theirs.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_type_hints

from pydantic import TypeAdapter, ValidationError

from llmctl.recipes.build_options import PluginUse
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint, PlacedPlugin
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.host.store import file_digest

if TYPE_CHECKING:
    from llmctl.runtime.plugins.base import Plugin

VARIABLE = "LLMCTL_PLUGINS"


def plugin_files() -> dict[Path, str]:
    """The listed files, with their digests."""
    paths = [expand_path(name) for name in os.environ.get(VARIABLE, "").split(os.pathsep) if name]
    for path in paths:
        if not path.is_file() or path.suffix != ".py":
            raise InputError(f"{VARIABLE} lists {path}, which is not a Python file")
    return {path: file_digest(path) for path in paths}


def with_plugins(checkpoint: Checkpoint, uses: Sequence[PluginUse]) -> Checkpoint:
    """The checkpoint, with each plugin placed after the feed-forward of its layers."""
    if not uses:
        return checkpoint
    for path, digest in plugin_files().items():
        _import(path, f"llmctl_plugin_{digest[:16]}")
    placed, count = [], checkpoint.config.num_layers
    for use in uses:
        plugin = _create(use, checkpoint.config.hidden_size)
        for layer in use.layers or range(count):
            if layer >= count:
                raise InputError(
                    f"build.plugins: {use.name} is put in layer {layer}, but the last is {count - 1}"
                )
            placed.append(PlacedPlugin(layer, use.name, asdict(plugin)))
    return replace(checkpoint, plugins=tuple(placed))


def _import(path: Path, name: str) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    if name in sys.modules or spec is None or spec.loader is None:
        return
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(
            f"{path}, listed in {VARIABLE}, does not load: {type(error).__name__}: {error}"
        ) from error


def _create(use: PluginUse, width: int) -> "Plugin":
    import torch

    from llmctl.runtime.plugins.base import PLUGINS

    if use.name not in PLUGINS:
        raise InputError(
            f"build.plugins: no plugin is named {use.name!r}; list the file that defines it in {VARIABLE}"
        )
    hints = get_type_hints(PLUGINS[use.name])
    types = {field.name: hints[field.name] for field in fields(PLUGINS[use.name])}
    try:
        values = {
            name: TypeAdapter(types.get(name, float)).validate_python(value)
            for name, value in use.fields.items()
        }
        plugin = PLUGINS[use.name](**values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"build.plugins: {use.name} can't take {first['input']}: {first['msg']}") from None
    except TypeError as error:
        raise InputError(f"build.plugins: the fields do not suit {use.name}: {error}") from None
    if plugin.output(width, torch.bfloat16) != (width, torch.bfloat16):
        raise InputError(
            f"build.plugins: {use.name} changes its input's width or type, which a layer must keep"
        )
    return plugin
