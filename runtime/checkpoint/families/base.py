"""What a family is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.keys import Config


@dataclass(frozen=True)
class Family:
    architecture: str
    """The class in `transformers`, as config.json's `architectures` names it."""
    layer: Callable[[Config, int], LayerSpec]
    """Picks the blocks of the layer with this index."""
    defaults: Config = field(default_factory=dict)
    """What `transformers` assumes for the keys that config.json leaves out."""
    extras: Callable[[Config], dict[str, Any]] = lambda config: {}
    """Further fields of `ModelConfig`."""
    text_config: Callable[[Config], Config] = lambda config: config
    """The text model's keys, from all of config.json. `Wrapper` finds them beside a vision tower's."""
    prefixes: Mapping[str, str | None] = field(default_factory=dict)
    """Replaces the start of a tensor's name, so that the layers are `model.layers.N`. The first match counts.

    None marks tensors that are no part of the text model, and are not loaded.
    """
    aliases: tuple[str, ...] = ()
    """Other names that `architectures` may give for the same model."""
    refused: tuple[str, ...] = ("per_layer_config",)
    """Keys that would change the output, and that `layer` does not apply."""
