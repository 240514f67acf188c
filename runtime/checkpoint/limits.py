"""The limits that a run works under."""

from dataclasses import dataclass

from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.errors import InputError
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.host.integers import cdiv

MOST_TOKENS_A_STEP = 2**24


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    tokens_per_block: int
    max_beam_width: int = 1

    @classmethod
    def resolve(
        cls, model: ModelConfig, build: BuildConfig, runtime: RuntimeConfig | None = None
    ) -> "Limits":
        """The engine's limits, lowered by those of `runtime`."""
        built = {
            "max_batch_size": build.max_batch_size,
            "max_num_tokens": build.max_num_tokens,
            "max_seq_len": build.max_seq_len or model.max_positions,
        }
        if built["max_seq_len"] > model.max_positions:
            raise InputError(
                f"build.max_seq_len is {build.max_seq_len}, but the model has only {model.max_positions} "
                "positions; lower it. `yarn` and `linear` RoPE scaling add positions, but `dynamic` does not"
            )
        limits = {key: getattr(runtime, key, None) or value for key, value in built.items()}
        for key, value in limits.items():
            if value > built[key]:
                raise InputError(
                    f"runtime.{key} is {value}, but the engine is built for at most {built[key]}; "
                    f"lower it, or rebuild with a higher build.{key}"
                )
        if limits["max_num_tokens"] > MOST_TOKENS_A_STEP:
            raise InputError(
                f"max_num_tokens is {limits['max_num_tokens']:,}, and a step can have {MOST_TOKENS_A_STEP:,} "
                "at most; lower it, since longer prompts are split over steps anyway"
            )
        # Every sequence of a step has at least one token in it.
        limits["max_batch_size"] = min(limits["max_batch_size"], limits["max_num_tokens"])
        return cls(**limits, tokens_per_block=build.tokens_per_block, max_beam_width=build.max_beam_width)

    @property
    def max_scored_rows(self) -> int:
        """The most prompt and draft tokens whose logits one step computes. Logits are wide."""
        return min(512, self.max_num_tokens)

    def blocks_for(self, num_tokens: int) -> int:
        return cdiv(num_tokens, self.tokens_per_block)
