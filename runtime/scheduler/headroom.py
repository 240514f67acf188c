"""The memory that a model's weights and steps leave."""

from dataclasses import dataclass

from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.limits import Limits


@dataclass(frozen=True)
class Headroom:
    """A device's memory, with the weights loaded."""

    total_bytes: int
    activation_bytes: int
    free_bytes: int
    """What is left after the activations too."""
    counts_bytes: int = 0
    """The counts for penalties, which are allocated already."""

    @classmethod
    def on_host(cls, total_bytes: int, available_bytes: int, activation_values: int) -> "Headroom":
        """The KV cache may use a quarter of the free memory, which other programs share."""
        activations = 4 * activation_values
        return cls(total_bytes, activations, max(available_bytes - activations, 0) // 4)

    @classmethod
    def least(cls, rooms: "list[Headroom]") -> "Headroom":
        """What each of several ranks has at least."""
        return cls(
            min(room.total_bytes for room in rooms),
            max(room.activation_bytes for room in rooms),
            min(room.free_bytes for room in rooms),
            min(room.counts_bytes for room in rooms),
        )

    def share(self, fraction: float, reserved: int) -> int:
        """The KV cache's. The counts come out of the rest, as long as half of that stays free."""
        free = self.free_bytes - reserved
        return int(min((free + self.counts_bytes) * fraction, free * (1 + fraction) / 2))


def activation_values(config: ModelConfig, limits: Limits) -> int:
    """An estimate of how many values the largest step holds at once, its logits included."""
    rows = limits.max_batch_size + limits.max_scored_rows
    return limits.max_num_tokens * config.activation_width + rows * config.vocab_size


def counts_bytes(config: ModelConfig, limits: Limits) -> int:
    """Penalties need two bytes for each token of the vocabulary and each sequence."""
    return 2 * limits.max_batch_size * config.vocab_size
