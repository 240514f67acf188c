"""Checkpoints that hold a text model beside a vision tower. Only the text model is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.keys import Config

PREFIXES: Mapping[str, str | None] = {
    # The names in the memory of `transformers`, under which adapters and some checkpoints are saved.
    "model.language_model.": "model.",
    "model.visual.": None,
    "model.vision_tower.": None,
    "model.multi_modal_projector.": None,
    "model.embed_vision.": None,
    "model.audio_tower.": None,
    "model.embed_audio.": None,
    # The older ones, which Gemma 3 and Mistral 3 keep on disk.
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "visual.": None,
    "vision_tower.": None,
    "multi_modal_projector.": None,
}
"""The text families hold these, since `quantize` drops the wrapper, and its adapters must still fit."""


@dataclass(frozen=True)
class Wrapper:
    architecture: str
    text_types: tuple[str, ...]
    """The families that its `text_config` may name. The first is the default."""
    tied: bool = False
    """Whether the head is the embedding, if config.json does not say."""

    def text_config(self, outer: Config) -> Config:
        inner = outer.get("text_config")
        if not isinstance(inner, dict):
            raise InputError(f"text_config is missing, which holds the text model of {self.architecture}")
        inner = {"model_type": self.text_types[0], **inner}
        if inner["model_type"] not in self.text_types:
            raise InputError(
                f"{self.architecture} with the text model {inner['model_type']!r} is not supported, "
                f"only with {' or '.join(self.text_types)}"
            )
        return {**inner, "tie_word_embeddings": self.tied or inner.get("tie_word_embeddings")}
