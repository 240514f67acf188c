"""A recipe's `runtime.speculative_config`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from llmctl.recipes.section import Section

KEYS = {
    "Lookahead": ("max_window_size", "max_ngram_size", "max_verification_set_size"),
    "NGram": ("max_draft_len", "max_matching_ngram_size"),
}


class SpeculativeConfig(Section):
    """Guessing tokens ahead, to confirm several in a step. The output does not change."""

    decoding_type: Literal["Lookahead", "NGram"]
    """`Lookahead` refines guesses with the model itself. `NGram` copies them from the text so far."""
    max_window_size: int = Field(default=4, ge=1, le=16)
    """Lookahead: how many future positions are refined in each step."""
    max_ngram_size: int = Field(default=3, ge=2, le=8)
    """Lookahead: the length of its n-grams, and so the most tokens that one step yields."""
    max_verification_set_size: int = Field(default=4, ge=1, le=16)
    """Lookahead: how many n-grams are verified in each step. Also spelled `verification_set_size`."""
    max_draft_len: int = Field(default=4, ge=1, le=32)
    """NGram: how many tokens are guessed in each step."""
    max_matching_ngram_size: int = Field(default=3, ge=1, le=32)
    """NGram: the most trailing tokens that are looked for in the text so far."""

    @model_validator(mode="before")
    @classmethod
    def _other_spelling(cls, values: Any) -> Any:
        if isinstance(values, dict) and "verification_set_size" in values:
            values = dict(values)
            size = values.pop("verification_set_size")
            if values.setdefault("max_verification_set_size", size) != size:
                raise ValueError("verification_set_size and max_verification_set_size differ; give only one")
        return values

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        for kind, keys in KEYS.items():
            for key in keys:
                if kind != self.decoding_type and getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} belongs to decoding_type {kind}, not {self.decoding_type}")
        return self


class LookaheadDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["Lookahead"] = "Lookahead"


class NGramDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["NGram"] = "NGram"
