"""Which part of a model each rank holds. Imports nothing heavy, so that a wrong size is refused first."""

from dataclasses import dataclass, replace

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.config import ModelConfig

SUMMED = ("out", "down")
"""The products that are split by input, so that the ranks' outputs must be added. Others split by output."""
ALIGNMENT = 16
"""Fast products want widths that are multiples of this."""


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
        whole = self.whole
        return replace(
            whole,
            num_heads=whole.num_heads // self.size,
            num_kv_heads=max(1, whole.num_kv_heads // self.size),
            intermediate_size=whole.intermediate_size // self.size,
        )

    def block(self, own: int, whole: int) -> slice:
        """This rank's `own` of `whole` places. With fewer blocks than ranks, neighbours hold the same one."""
        index = self.rank * (whole // own) // self.size
        return slice(index * own, (index + 1) * own)

    def tokens(self, rank: int) -> slice:
        """A rank's rows of the embedding and the head. The ranks' shares need not be equal."""
        count = self.whole.vocab_size
        unit = ALIGNMENT if count >= ALIGNMENT * self.size else 1
        units = -(-count // unit)
        return slice(rank * units // self.size * unit, min((rank + 1) * units // self.size * unit, count))


def check_divides(config: ModelConfig, size: int) -> None:
    if problem := _problem(config, size):
        sizes = [str(other) for other in range(1, config.num_heads + 1) if not _problem(config, other)]
        raise InputError(
            f"build.tensor_parallel_size is {size}, which {problem}; the sizes that suit this model are "
            + ", ".join(sizes)
        )


def _problem(config: ModelConfig, size: int) -> str | None:
    if config.num_heads % size:
        return f"does not divide the model's {config.num_heads} attention heads"
    if config.num_kv_heads % size and size % config.num_kv_heads:
        return f"neither divides the model's {config.num_kv_heads} key-value heads nor is a multiple of them"
    if config.intermediate_size % size:
        return f"does not divide the model's intermediate size of {config.intermediate_size}"
    if config.vocab_size < size:
        return f"exceeds the model's vocabulary of {config.vocab_size}"
    return None
