"""Compiling an ONNX graph to a TensorRT plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmctl.builder.graph import Graph
from llmctl.runtime.artifact.choice import RTX_STAND_INS, RTX_SUPPORTED
from llmctl.runtime.backends.tensorrt.library import PlanError, load_library
from llmctl.runtime.backends.tensorrt.plugin import register_plugins
from llmctl.runtime.host import machine
from llmctl.runtime.host.machine import RTX

USUAL_TOKENS = 256
"""A plan has one profile. More would gain nothing, since TensorRT-RTX compiles kernels for each size."""


class Range(NamedTuple):
    """The sizes that a dimension takes."""

    least: int
    usual: int
    most: int


Profile = Mapping[str, Range]


class Compiler:
    def __init__(self, library: str, targets: Sequence[str]) -> None:
        if not (gpu := machine.find_gpu()) or [*targets] != [gpu.target]:
            targets = list(dict.fromkeys(RTX_STAND_INS.get(target, target) for target in targets))
        self._library, self._targets = load_library(library), targets
        if library != RTX:
            register_plugins(self._library.trt)
        self._builder = self._library.trt.Builder(self._library.logger)

    def compile(self, graph: Graph, profiles: Sequence[Profile], path: Path) -> None:
        library, trt = self._library, self._library.trt
        network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, library.logger)
        model = graph.to_onnx(with_large_weights=False).SerializeToString()
        parsed = (
            parser.load_model_proto(model)
            and all(
                parser.load_initializer(name, tensor.data_ptr(), tensor.nbytes)
                for name, tensor in graph.large_weights().items()
            )
            and parser.parse_model_proto()
        )
        if not parsed:
            said = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise PlanError(f"{library.name} could not read the graph {graph.name}: {said}")
        config = self._config()
        for profile in profiles:
            config.add_optimization_profile(self._profile(graph, profile))
        plan = self._builder.build_serialized_network(network, config)
        if plan is None:
            raise library.failure(f"compile {graph.name}")
        path.write_bytes(plan)

    def _config(self) -> Any:
        trt, config = self._library.trt, self._builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        config.max_aux_streams = 0
        if self._library.name == RTX:
            # Not REQUIRE_USER_ALLOCATION, which NVIDIA advises for CUDA graphs: with it, 1.6 crashes on an
            # H100 as soon as a plan of varying shapes runs. These plans are captured without it.
            config.num_compute_capabilities = len(self._targets)
            for index, target in enumerate(self._targets):
                name = target.upper() if target in RTX_SUPPORTED else "CURRENT"
                if not config.set_compute_capability(getattr(trt.ComputeCapability, name), index):
                    raise self._library.failure(f"build for {target}")
        return config

    def _profile(self, graph: Graph, ranges: Profile) -> Any:
        profile = self._builder.create_optimization_profile()
        for name, (_, shape) in graph.inputs.items():
            if any(isinstance(size, str) for size in shape):
                sizes = (ranges[size] if isinstance(size, str) else (size,) * 3 for size in shape)
                profile.set_shape(name, *zip(*sizes, strict=True))
        return profile
