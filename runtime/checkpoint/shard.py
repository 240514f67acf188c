"""Which part of a model each rank holds. Imports nothing heavy, so that a wrong size is refused first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.formats.base import Storage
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


def check_divides(config: ModelConfig, size: int, storage: Storage | None = None) -> None:
    """With `storage`, also that no rank's share cuts what has to share a scale."""
    if problem := _problem(config, size, storage):
        sizes = [str(other) for other in range(1, MOST_RANKS + 1) if not _problem(config, other, storage)]
        raise InputError(
            f"build.tensor_parallel_size is {size}, which {problem}; the sizes that suit this model are "
            + ", ".join(sizes)
        )


def _problem(config: ModelConfig, size: int, storage: Storage | None) -> str | None:
    for block in config.block_counts:
        if problem := block.split_problem(size):
            return problem
    if config.vocab_size < size:
        return f"exceeds the model's vocabulary of {config.vocab_size}"
    for module, is_depth, share in _shares(config, size) if storage else ():
        scheme = storage and storage.of(module)
        if scheme and share % (unit := _unit(scheme, is_depth, module.endswith("experts"))):
            return f"gives a rank {share} channels of {module}, where its format needs a multiple of {unit}"
    return None


def _shares(config: ModelConfig, size: int) -> Iterator[tuple[str, bool, int]]:
    """Each module that ranks cut, whether they cut its inputs, and how wide a share is."""
    for index, whole in enumerate(config.layers if size > 1 else ()):
        own = whole.split(size)
        for key, gemm in own.gemms.items():
            is_depth = gemm.depth != whole.gemms[key].depth
            for (name, width), uncut in zip(gemm.projections, whole.gemms[key].projections, strict=True):
                if is_depth or width != uncut.width:
                    yield f"model.layers.{index}.{name}", is_depth, gemm.depth if is_depth else width
        if isinstance(experts := own.feed_forward, ExpertsSpec):
            yield f"{experts.module_in(index)}.experts", True, experts.intermediate_size


def _unit(scheme: Storage, is_depth: bool, is_experts: bool) -> int:
    if scheme.granularity == "block":
        return 128
    if scheme.algo == "nvfp4" and is_depth:
        return 16
    return 32 if scheme.algo.startswith("int4") and is_experts else 1
