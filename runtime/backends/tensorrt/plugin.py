"""The one `IPluginV3` binding through which full TensorRT calls any plugin from inside a plan.

Only the packed inputs and the output are the plan's tensors. The step's reach `enqueue` through
`step_state`, so the KV cache is written in place, and its size, which is settled at start-up, is no part
of the plan.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, fields
from functools import cache
from types import SimpleNamespace
from typing import Any, get_type_hints

import numpy as np
import torch

from llmctl.runtime.backends.tensorrt.library import PlanError
from llmctl.runtime.plugins.base import PLUGINS, Plugin
from llmctl.runtime.weights.fp8 import FP8

NAMESPACE, VERSION = "llmctl", "1"
TORCH_TYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "FP8": FP8}

_state: ContextVar[Mapping[str, torch.Tensor] | None] = ContextVar("step_state", default=None)


@contextmanager
def step_state(state: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Give the step's tensors to the plugins of the plans that this thread runs."""
    token = _state.set(state)
    try:
        yield
    finally:
        _state.reset(token)


def register_plugins(trt: Any) -> None:
    """Make every plugin known to this TensorRT, which must precede building or loading a plan."""
    for definition in PLUGINS.values():
        _register(trt, definition)


@cache  # The registry does not keep a creator alive; this does.
def _register(trt: Any, definition: type[Plugin]) -> Any:
    types = get_type_hints(definition)
    kinds = {int: trt.PluginFieldType.INT64, float: trt.PluginFieldType.FLOAT32}

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = definition.name, NAMESPACE, VERSION
            self.field_names = trt.PluginFieldCollection(
                [
                    trt.PluginField(field.name, np.array([]), kinds[types[field.name]])
                    for field in fields(definition)
                ]
            )

        def create_plugin(self, name: str, collection: Any, phase: Any) -> Any:
            values = {field.name: types[field.name](field.data[0]) for field in collection}
            return _binding(trt)(definition(**values))

    creator = Creator()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise PlanError(f"TensorRT already has a plugin named {definition.name!r}; rename yours")
    return creator


@cache
def _binding(trt: Any) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
    trt_types = {dtype: getattr(trt.DataType, name) for name, dtype in TORCH_TYPES.items()}

    class Binding(*bases):  # type: ignore[misc]
        def __init__(self, plugin: Plugin) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_namespace, self.plugin_version = plugin.name, NAMESPACE, VERSION
            self.num_outputs = 1
            self.plugin = plugin
            # A PluginField points into its array.
            self._values = {name: np.array([value]) for name, value in asdict(plugin).items()}

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Binding(self.plugin)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            kinds = {"i": trt.PluginFieldType.INT64, "f": trt.PluginFieldType.FLOAT64}
            return trt.PluginFieldCollection(
                [
                    trt.PluginField(name, value, kinds[value.dtype.kind])
                    for name, value in self._values.items()
                ]
            )

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [trt_types[self.plugin.output(1, TORCH_TYPES[input_types[0].name])[1]]]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, expressions: Any) -> list[Any]:
            width, _ = self.plugin.output(inputs[0][1].get_constant_value(), torch.float32)
            return [trt.DimsExprs([inputs[0][0], expressions.constant(width)])]

        def supports_format_combination(self, position: int, tensors: Sequence[Any], num_inputs: int) -> bool:
            x, asked = tensors[0].desc, tensors[position].desc
            if asked.format.name != "LINEAR" or x.type.name not in TORCH_TYPES:
                return False
            if position < num_inputs:
                return asked.type.name in TORCH_TYPES
            return [asked.type] == self.get_output_data_types([x.type])

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            pass

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            pass

        def set_tactic(self, tactic: int) -> None:
            pass

        def enqueue(
            self, input_descs: Any, output_descs: Any, inputs: Any, outputs: Any, workspace: int, stream: int
        ) -> None:
            state = _state.get()
            if state is None:  # The builder is timing the layer, and reads no result.
                return
            x, *others = (_tensor_at(inputs[at], desc) for at, desc in enumerate(input_descs))
            out = _tensor_at(outputs[0], output_descs[0])
            with _on_stream(stream):
                self.plugin(x, state, out, others)  # It may overwrite x, which nothing else reads.

    return Binding


def _on_stream(handle: int) -> Any:
    return torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream())


def _tensor_at(address: int, desc: Any) -> torch.Tensor:
    dtype, shape = TORCH_TYPES[desc.type.name], tuple(desc.dims)
    return _bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def _bytes_at(address: int, size: int) -> torch.Tensor:
    """GPU memory that TensorRT owns. As bytes, because the array interface has no bfloat16 or FP8."""
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
