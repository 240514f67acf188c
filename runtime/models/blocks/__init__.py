"""The blocks that layers are made of."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import BlockSpec
from llmctl.runtime.checkpoint.blocks.clamped_experts import ClampedExpertsSpec
from llmctl.runtime.checkpoint.blocks.delta_net import DeltaNetSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.blocks.scaled_experts import ScaledExpertsSpec
from llmctl.runtime.checkpoint.blocks.shared_expert import SharedExpertSpec
from llmctl.runtime.models.blocks.attention import Attention
from llmctl.runtime.models.blocks.base import Block
from llmctl.runtime.models.blocks.clamped_experts import ClampedExperts
from llmctl.runtime.models.blocks.delta_net import DeltaNet
from llmctl.runtime.models.blocks.experts import MixtureOfExperts
from llmctl.runtime.models.blocks.mlp import Mlp
from llmctl.runtime.models.blocks.scaled_experts import ScaledExperts
from llmctl.runtime.models.blocks.shared_expert import SharedExpert

BLOCKS: dict[type[BlockSpec], type[Block]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    MlpSpec: Mlp,
    ExpertsSpec: MixtureOfExperts,
    ClampedExpertsSpec: ClampedExperts,
    ScaledExpertsSpec: ScaledExperts,
    SharedExpertSpec: SharedExpert,
}
"""The block that runs each kind of spec."""
