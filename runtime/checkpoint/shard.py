"""Which part of a model each rank holds. Imports nothing heavy, so that a wrong size is refused first."""

from dataclasses import dataclass, replace

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.host.integers import cdiv

ALIGNMENT = 16
"""Fast GEMMs want widths that are multiples of this."""
MOST_RANKS = 128
"""The largest size that an error suggests."""


@dataclass(frozen=True)
class Shard:
    rank: int
    size: int
    whole: ModelConfig

    def __post_init__(self) -> None:
        check_divides(self.whole, self.size)

    @property
    def config(self) -> ModelConfig:
        """The narrower model that this rank runs. Its vocabulary is the whole one, as its logits are."""
        return replace(self.whole, layers=tuple(layer.split(self.size) for layer in self.whole.layers))

    def block(self, own: int, whole: int) -> slice:
        """This rank's `own` of `whole` places. With fewer blocks than ranks, neighbours hold the same one."""
        index = self.rank * (whole // own) // self.size
        return slice(index * own, (index + 1) * own)

    def tokens(self, rank: int) -> slice:
        """A rank's rows of the embedding and the head. The ranks' shares need not be equal."""
        count = self.whole.vocab_size
        unit = ALIGNMENT if count >= ALIGNMENT * self.size else 1
        units = cdiv(count, unit)
        return slice(rank * units // self.size * unit, min((rank + 1) * units // self.size * unit, count))


def check_divides(config: ModelConfig, size: int) -> None:
    if problem := _problem(config, size):
        sizes = [str(other) for other in range(1, MOST_RANKS + 1) if not _problem(config, other)]
        raise InputError(
            f"build.tensor_parallel_size is {size}, which {problem}; the sizes that suit this model are "
            + ", ".join(sizes)
        )


def _problem(config: ModelConfig, size: int) -> str | None:
    for block in config.block_counts:
        if problem := block.split_problem(size):
            return problem
    if config.vocab_size < size:
        return f"exceeds the model's vocabulary of {config.vocab_size}"
    return None
