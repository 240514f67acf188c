"""What the spec of any block answers. A layer is two blocks: a mixer, then a feed-forward."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from llmctl.runtime.checkpoint.cache_specs import CacheSpec


class Projection(NamedTuple):
    name: str
    """The module's name inside its layer, such as `self_attn.q_proj`."""
    width: int
    """Of its output."""


class Gemm(NamedTuple):
    """One matrix multiplication, which stacks the projections that read the same input.

    Neighbours with the same name are consecutive sections of one stored matrix. Ranks split each of them.
    """

    depth: int
    """The input's width."""
    projections: tuple[Projection, ...]
    biased: bool = False
    adaptable: bool = True
    """Whether LoRA may target it. If so, it stacks at most three stored matrices."""

    @property
    def widths(self) -> dict[str, int]:
        """The output's width for each stored matrix."""
        widths: dict[str, int] = {}
        for name, width in self.projections:
            widths[name] = widths.get(name, 0) + width
        return widths

    @property
    def parameters(self) -> int:
        return self.depth * sum(width for _, width in self.projections)


class BlockSpec(ABC):
    """A subclass is a frozen dataclass. Names of tensors are relative to the layer, `model.layers.N.`."""

    @property
    @abstractmethod
    def gemms(self) -> Mapping[str, Gemm]:
        """In the order in which they run. Keys differ from those of the layer's other blocks."""

    @property
    def tensors(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of what it stores besides its GEMMs."""
        return {}

    def owns(self, name: str) -> bool:
        """Whether it reads this tensor or module. A checkpoint with a tensor that none owns is refused."""
        return name in self.tensors or any(name in gemm.widths for gemm in self.gemms.values())

    def algo_problem(self, algo: str) -> str | None:
        """Why it can't run with weights that are quantized so. `algo` is as in `Checkpoint`."""
        return None

    def split_problem(self, ranks: int) -> str | None:
        """Why so many ranks can't share it, to follow the words "tensor_parallel_size is 3, which"."""
        return None if ranks == 1 else f"is more than the one rank that {type(self).__name__} runs on"

    def split(self, ranks: int) -> Self:
        """The narrower block that each rank runs. The ranks' outputs are added.

        Comparing it with the whole tells which rows or columns of each matrix a rank reads.
        """
        return self

    @property
    def parameters(self) -> int:
        """The number of weights in its matrices."""
        return sum(gemm.parameters for gemm in self.gemms.values())

    @property
    def active_parameters(self) -> int:
        """How many of them multiply one token."""
        return self.parameters

    def parameters_read(self, tokens: float) -> float:
        """How many of them a step of so many tokens reads, on average."""
        return self.parameters

    @property
    def activation_width(self) -> int:
        """A generous bound on the values that it holds at once for one token."""
        return 2 * max((gemm.depth + sum(gemm.widths.values()) for gemm in self.gemms.values()), default=0)


class MixerSpec(BlockSpec):
    """A block through which tokens see earlier ones."""

    @property
    @abstractmethod
    def cache(self) -> CacheSpec:
        """What it keeps between steps."""

    @property
    def flops_per_pair(self) -> int:
        """The arithmetic for each cached token that a token attends to."""
        return 0

    @property
    def flops_per_token(self) -> int:
        """The arithmetic besides its GEMMs that does not grow with the context."""
        return 0


class BranchSpec(NamedTuple):
    """A second feed-forward beside the first. Their outputs are each normed, and then added."""

    block: BlockSpec
    norm: str
    """The name of the norm before it."""
    output_norms: tuple[str, str]
    """Of the layer's own feed-forward, and of this one. The layer's second output norm follows their sum."""


@dataclass(frozen=True)
class LayerSpec:
    """Each block reads an RMS norm of the residual stream, and adds its output to that stream."""

    mixer: MixerSpec
    feed_forward: BlockSpec
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    """The names of the norms before the mixer and before the feed-forward."""
    output_norms: tuple[str, str] | None = None
    """The names of the norms after them, if the family has such."""
    branch: BranchSpec | None = None
    scalar: str | None = None
    """The name of a stored number that multiplies the residual stream after the layer."""

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        """In the order in which they run."""
        return self.mixer, self.feed_forward, *([self.branch.block] if self.branch else [])

    @property
    def all_norms(self) -> tuple[str, ...]:
        of_branch = (self.branch.norm, *self.branch.output_norms) if self.branch else ()
        return *self.norms, *(self.output_norms or ()), *of_branch

    @property
    def gemms(self) -> dict[str, Gemm]:
        return {key: gemm for block in self.blocks for key, gemm in block.gemms.items()}

    def split(self, ranks: int) -> Self:
        mixer, feed_forward = self.mixer.split(ranks), self.feed_forward.split(ranks)
        branch = self.branch._replace(block=self.branch.block.split(ranks)) if self.branch else None
        return replace(self, mixer=mixer, feed_forward=feed_forward, branch=branch)
