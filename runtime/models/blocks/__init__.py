"""The blocks that layers are made of."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import BlockSpec
from llmctl.runtime.checkpoint.blocks.delta_net import DeltaNetSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.models.blocks.attention import Attention
from llmctl.runtime.models.blocks.base import Block
from llmctl.runtime.models.blocks.delta_net import DeltaNet
from llmctl.runtime.models.blocks.experts import MixtureOfExperts
from llmctl.runtime.models.blocks.mlp import Mlp

BLOCKS: dict[type[BlockSpec], type[Block]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    MlpSpec: Mlp,
    ExpertsSpec: MixtureOfExperts,
}
"""The block that runs each kind of spec."""
