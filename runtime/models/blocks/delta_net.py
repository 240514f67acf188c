"""The gated delta net: a GEMM for its gates and one for its other inputs, the plugin, and a last GEMM."""

from dataclasses import dataclass
from typing import Self, cast

import torch

from llmctl.runtime.checkpoint.blocks.delta_net import MODULE, DeltaNetSpec
from llmctl.runtime.models.blocks.base import Mixer, RopeTables
from llmctl.runtime.models.ops import Ops, Value, as_input
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.plugins.delta_net import GatedDeltaNet
from llmctl.runtime.weights.linear import Linear


@dataclass(frozen=True, eq=False)
class DeltaNet(Mixer):
    gates: Linear
    qkvz: Linear
    delta_net: GatedDeltaNet
    out: Linear

    @classmethod
    def read(cls, spec: DeltaNetSpec, reader: LayerReader) -> Self:
        gates, qkvz, out = (reader.linear(key) for key in ("gates", "qkvz", "out"))
        delta_net = GatedDeltaNet(
            layer=reader.index,
            num_key_heads=spec.num_key_heads,
            num_value_heads=spec.num_value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            conv_width=spec.conv_width,
            norm_eps=reader.checkpoint.config.norm_eps,
            qkv_gain=qkvz.gains[0],
            z_gain=qkvz.gains[-1],
            b_gain=gates.gains[0],
            a_gain=gates.gains[1],
            output_scale=out.input_scale or 0.0,
        )
        return cls(gates, qkvz, delta_net, out)

    @classmethod
    def constants(
        cls, spec: DeltaNetSpec, reader: LayerReader, rope_table: RopeTables
    ) -> dict[str, torch.Tensor]:
        whole = cast(DeltaNetSpec, reader.checkpoint.whole_config.layers[reader.index].mixer)

        def read(name: str) -> torch.Tensor:
            return reader.tensor(f"{MODULE}.{name}", whole.tensors[f"{MODULE}.{name}"]).float()

        sections = read("conv1d.weight")[:, 0].split(whole.sections)
        conv = [each[reader.share(own, len(each))] for each, own in zip(sections, spec.sections, strict=True)]
        heads = reader.share(spec.num_value_heads, whole.num_value_heads)
        return {
            f"delta_conv.{reader.index}": torch.cat(conv).T.contiguous(),
            f"delta_decay.{reader.index}": torch.stack([read("A_log")[heads].exp(), read("dt_bias")[heads]]),
            f"delta_norm.{reader.index}": read("norm.weight"),  # Unlike the other norms, it has no offset.
        }

    @property
    def input_scale(self) -> None:
        """The gates usually need the unrounded input."""
        return None

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        gates = ops.linear(as_input(ops, ops.keep(x), self.gates), self.gates)
        return ops.plugin(self.delta_net, ops.linear(as_input(ops, x, self.qkvz), self.qkvz), gates)

    def project(self, ops: Ops[Value], x: Value) -> Value:
        return ops.linear(x, self.out)
