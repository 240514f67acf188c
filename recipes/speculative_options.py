"""A recipe's `runtime.speculative_config`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from llmctl.recipes.section import Section

ON_DEVICE = ("NGram", "DraftTarget", "MTP")
NGRAM_DRAFT_LEN = 7
"""Its drafts cost nothing to make, and a step takes as long with 8 rows as with 5."""
TYPES_OF_KEY = {
    **dict.fromkeys(("max_window_size", "max_ngram_size", "max_verification_set_size"), ("Lookahead",)),
    **dict.fromkeys(("max_draft_len", "adapt_draft_len"), ON_DEVICE),
    "max_matching_ngram_size": ("NGram",),
    "speculative_model_dir": ("DraftTarget",),
}
SPELLINGS = {
    "verification_set_size": "max_verification_set_size",
    "num_nextn_predict_layers": "max_draft_len",
    "speculative_model": "speculative_model_dir",
}


class SpeculativeConfig(Section):
    """Guessing tokens ahead, to confirm several in a step. The output does not change."""

    decoding_type: Literal["Lookahead", "NGram", "DraftTarget", "MTP"]
    """Who guesses: the model by iteration, a search of the text, a smaller model, or the model's head."""
    max_window_size: int = Field(default=4, ge=1, le=16)
    """Lookahead: how many future positions are refined in each step."""
    max_ngram_size: int = Field(default=3, ge=2, le=8)
    """Lookahead: the length of its n-grams, and so the most tokens that one step yields."""
    max_verification_set_size: int = Field(default=4, ge=1, le=16)
    """Lookahead: how many n-grams are verified in each step. Also spelled `verification_set_size`."""
    max_draft_len: int = Field(default=4, ge=1, le=32)
    """The others: the most tokens guessed in a step, 7 for NGram. Also spelled `num_nextn_predict_layers`."""
    adapt_draft_len: bool = True
    """The others: guess fewer, or none, where that measures faster."""
    max_matching_ngram_size: int = Field(default=3, ge=1, le=32)
    """NGram: the most trailing tokens that are looked for in the text so far."""
    speculative_model_dir: str | None = Field(default=None, min_length=1)
    """DraftTarget: the smaller model's hub name, folder or engine. Also spelled `speculative_model`."""

    @property
    def on_device(self) -> bool:
        """Whether the device makes and accepts the drafts."""
        return self.decoding_type in ON_DEVICE

    @model_validator(mode="before")
    @classmethod
    def _other_spellings_and_defaults(cls, values: Any) -> Any:
        for other, key in SPELLINGS.items():
            if isinstance(values, dict) and other in values:
                values = dict(values)
                value = values.pop(other)
                if values.setdefault(key, value) != value:
                    raise ValueError(f"{other} and {key} differ; give only one")
        kind = cls.model_fields["decoding_type"].default
        if isinstance(values, dict) and values.get("decoding_type", kind) == "NGram":
            values = {"max_draft_len": NGRAM_DRAFT_LEN, **values}
        return values

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        for key, kinds in TYPES_OF_KEY.items():
            if self.decoding_type not in kinds and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"{key} belongs to decoding_type {' or '.join(kinds)}, not {self.decoding_type}"
                )
        return self


class LookaheadDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["Lookahead"] = "Lookahead"


class NGramDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["NGram"] = "NGram"


class DraftTargetDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["DraftTarget"] = "DraftTarget"


class MTPDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["MTP"] = "MTP"
