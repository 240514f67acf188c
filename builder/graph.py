"""An ONNX graph under construction, whose weights stay in torch's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

from llmctl.runtime.artifact.program import Port
from llmctl.runtime.weights.fp8 import FP8

OPSET, IR_VERSION = 23, 11
PLUGIN_DOMAIN = "trt.plugins"

ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int32: TensorProto.INT32,
    FP8: TensorProto.FLOAT8E4M3FN,
}

Shape = Sequence[int | str]
"""A string names a dimension that varies."""


@dataclass(frozen=True)
class Value:
    """A `[rows, width]` tensor of a graph."""

    name: str
    width: int
    dtype: torch.dtype

    def port(self) -> Port:
        return Port(name=self.name, width=self.width, dtype=str(self.dtype).removeprefix("torch."))


class Graph:
    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: dict[str, tuple[torch.dtype, Shape]] = {}
        self.outputs: dict[str, tuple[torch.dtype, Shape]] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self._int4: set[str] = set()

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add an operator with one output, and return that output's name."""
        return self.multi_node(op, inputs, 1, **attributes)[0]

    def multi_node(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        name = f"{op}_{len(self.nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def cast(self, name: str, source: torch.dtype, dtype: torch.dtype) -> str:
        return name if source == dtype else self.node("Cast", name, to=ONNX_TYPES[dtype])

    def weight(self, tensor: torch.Tensor) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights[name] = tensor.contiguous()
        return name

    def int4_weight(self, codes: torch.Tensor) -> str:
        """A matrix of `codes - 8`. ONNX holds two neighbours in a byte, the first in its low half."""
        name = self.weight((codes[:, 0::2] | codes[:, 1::2] << 4) ^ 0x88)
        self._int4.add(name)
        return name

    def scalar(self, value: float, dtype: torch.dtype = torch.float32) -> str:
        return self.weight(torch.tensor(value).to(dtype))

    def output(self, name: str, source: str, dtype: torch.dtype, shape: Shape) -> None:
        """Publish a tensor under `name`."""
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [name if old == source else old for old in names]
        self.outputs[name] = (dtype, shape)

    def large_weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.weights.items() if tensor.dim() > 1}

    def to_onnx(self, *, with_large_weights: bool = True) -> onnx.ModelProto:
        """The model. TensorRT takes the large weights by address: a protobuf is a copy, and ends at 2 GB."""
        left_out = {} if with_large_weights else self.large_weights()
        initializers = []
        for name, tensor in self.weights.items():
            if name in self._int4:
                proto = TensorProto(
                    name=name, data_type=TensorProto.INT4, dims=(len(tensor), 2 * tensor.shape[1])
                )
            else:
                proto = TensorProto(name=name, data_type=ONNX_TYPES[tensor.dtype], dims=tensor.shape)
            if name not in left_out:
                proto.raw_data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            initializers.append(proto)
        inputs, outputs = (
            [
                helper.make_tensor_value_info(name, ONNX_TYPES[kind[0]], kind[1])
                for name, kind in ports.items()
            ]
            for ports in (self.inputs, self.outputs)
        )
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain == PLUGIN_DOMAIN for node in self.nodes):
            opsets.append(helper.make_opsetid(PLUGIN_DOMAIN, 1))
        graph = helper.make_graph(self.nodes, self.name, inputs, outputs, initializers)
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="llmctl")
