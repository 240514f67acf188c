"""The decoder as one graph with its plugins inside, for full TensorRT."""

from dataclasses import asdict

import torch

from llmctl.builder.dense import FLOAT, DenseOps
from llmctl.builder.graph import PLUGIN_DOMAIN, Graph, Value
from llmctl.runtime.artifact.program import LOGITS, SAMPLE_ROWS, RunPlan
from llmctl.runtime.backends.tensorrt.plugin import NAMESPACE, VERSION
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.lora.ops import with_adapters
from llmctl.runtime.models.decoder import Model, decode
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.linear import Linear

SAMPLES = "samples"


class WholeOps(DenseOps):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(Graph("model"), dtype)

    def record(self, model: Model, adapted: ModelConfig | None = None) -> RunPlan:
        """With `adapted`, the model's config, the plans take adapters."""
        logits, graph = decode(with_adapters(self, adapted) if adapted else self, model), self.graph
        graph.output(LOGITS, logits.name, logits.dtype, [SAMPLES, logits.width])
        output = Value(LOGITS, logits.width, logits.dtype).port()
        plugins = sorted({node.op_type for node in graph.nodes if node.domain == PLUGIN_DOMAIN})
        return RunPlan(
            plan=f"{graph.name}.plan", inputs=list(graph.inputs), outputs=[output], plugins=plugins
        )

    def plugin(self, plugin: Plugin, x: Value, *others: Value) -> Value:
        """TensorRT's parser looks an unknown operator up among the plugins, and passes it the attributes."""
        naming = {"domain": PLUGIN_DOMAIN, "plugin_namespace": NAMESPACE, "plugin_version": VERSION}
        name = self.graph.node(plugin.name, *(each.name for each in (x, *others)), **naming, **asdict(plugin))
        return Value(name, *plugin.output(x.width, x.dtype))

    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value:
        return self.plugin(adapters, self.linear(x, linear), x)

    def keep(self, x: Value) -> Value:
        return x

    def sampled(self, x: Value) -> Value:
        graph = self.graph
        graph.inputs[SAMPLE_ROWS] = (torch.int32, [SAMPLES])
        if x.dtype != FP8:
            return Value(graph.node("Gather", x.name, SAMPLE_ROWS), x.width, x.dtype)
        # Gather takes no FP8. With a scale of 1, the way there and back changes nothing.
        wide = graph.node("DequantizeLinear", x.name, graph.scalar(1.0, FLOAT))
        return self.narrow(graph.node("Gather", wide, SAMPLE_ROWS), x.width, 1.0)
