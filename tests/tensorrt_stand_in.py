"""TensorRT-RTX's run-time classes over ONNX Runtime, so that all of the back end's logic runs on a CPU.

Like the real ones they get only addresses and shapes, and refuse what those refuse.
"""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx
import torch
from onnx.reference import ReferenceEvaluator

from llmctl.builder.checked_segments import CheckedSegments, twin_ops
from llmctl.builder.plugin_choice import PluginChoice
from llmctl.builder.segments import SegmentOps
from llmctl.recipes.build_options import PluginConfig
from llmctl.runtime.artifact.program import Program, max_rows
from llmctl.runtime.backends.tensorrt.backend import TensorRTBackend
from llmctl.runtime.backends.tensorrt.library import PlanError
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.tensorrt.warm_up import WarmUp
from llmctl.runtime.host.progress import progress
from llmctl.runtime.models.weights import WeightReader

CPU_ALIGNMENT = 64


def memory_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class IRuntimeCache:
    def __init__(self):
        self._shapes = set()

    def serialize(self):
        return memoryview("\n".join(["kernels", *sorted(self._shapes)]).encode())

    def deserialize(self, blob):
        header, *shapes = blob.decode().split("\n")
        self._shapes.update(shapes)
        return header == "kernels"


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy == tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._config, self._shapes, self._addresses, self._memory = engine, config, {}, {}, None

    def update_device_memory_size_for_shapes(self):
        self._sized = True
        return self._engine.device_memory_size_v2

    def set_device_memory(self, address, size):
        assert self._sized
        assert size >= self._engine.device_memory_size_v2
        self._memory = address

    def set_input_shape(self, name, shape):
        self._shapes[name], self._memory, self._sized = shape, None, False
        return name == "embedding" or 1 <= shape[0] <= self._engine._library.max_rows

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % CPU_ALIGNMENT == 0

    def execute_async_v3(self, stream):
        engine, graph = self._engine, self._engine._model.graph
        (rows,) = {shape[0] for name, shape in self._shapes.items() if name != "embedding"}
        assert self._memory
        engine._library.activations.add(self._memory)
        eager = self._config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
        kernel = f"{graph.name} {rows if eager else 'any'}"
        if kernel not in self._config._cache._shapes:
            self._config._cache._shapes.add(kernel)
            engine._library.compiled.append(kernel)

        def describe(port):
            kind = port.type.tensor_type
            shape = [dim.dim_value or rows for dim in kind.shape.dim]
            return port.name, kind.elem_type, shape, self._addresses[port.name]

        engine._run([describe(port) for port in graph.input], [describe(port) for port in graph.output])
        return True


class ICudaEngine:
    def __init__(self, library, model):
        self._library, self._model = library, model
        onnx.checker.check_model(model, full_check=True)
        bfloat16 = model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
        self._run = self._run_reference if bfloat16 else self._run_session
        if not bfloat16:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            # Its Q/DQ rewrites are for integers.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    @property
    def device_memory_size_v2(self):
        return 100 * len(self._model.graph.node)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config):
        return IExecutionContext(self, config)

    def _run_session(self, inputs, outputs):
        binding = self._session.io_binding()
        for bind, ports in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, kind, shape, address in ports:
                bind(name, "cpu", 0, kind, shape, address)
        self._session.run_with_iobinding(binding)

    def _run_reference(self, inputs, outputs):
        """ONNX Runtime has no bfloat16 GEMMs on a CPU."""

        def view(name, kind, shape, address):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
            return memory_at(address, int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(self._model).run(None, {port[0]: view(*port) for port in inputs})
        for port, result in zip(outputs, results, strict=True):
            view(*port)[...] = result


class StandInLibrary:
    """Takes the place of `tensorrt_library.Library`. `models` maps a plan's bytes to its ONNX model."""

    name, logger, free_bytes = "tensorrt-rtx", None, 2**30

    def __init__(self, monkeypatch, max_rows):
        self.models, self.max_rows, self.activations, self.compiled = {}, max_rows, set(), []
        runtime = SimpleNamespace(deserialize_cuda_engine=self._deserialize)
        self.trt = SimpleNamespace(**{**vars(tensorrt_rtx), "Runtime": lambda logger: runtime})
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
        stream = SimpleNamespace(cuda_stream=1, synchronize=lambda: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (self.free_bytes, 2**30))

    def failure(self, what):
        return PlanError(f"could not {what}")

    def _deserialize(self, plan):
        return ICudaEngine(self, self.models[plan[:]]) if plan[:] in self.models else None


def record_segments(setup, lora=False, **plugin_config):
    graphs = []
    model = WeightReader(setup.checkpoint, setup.dtype, setup.device).model()
    adapted = setup.checkpoint.config if lora else None
    ops = SegmentOps(setup.dtype, graphs.append, PluginChoice(PluginConfig(**plugin_config)))
    return graphs, ops.record(model, adapted)


def stand_in_plans(setup, folder, monkeypatch, graphs, steps, *, lora=False):
    library = StandInLibrary(monkeypatch, max_rows(setup.limits))
    for graph in graphs:
        (folder / f"{graph.name}.plan").write_text(graph.name)
        library.models[graph.name.encode()] = graph.to_onnx()
    program = Program(max_rows=library.max_rows, steps=steps, takes_adapters=lora)
    program = Program.model_validate_json(program.model_dump_json())
    return program, Plans.of(library, folder, program, setup.device, cache_file=folder / "kernels"), library


def stand_in_backend(setup, folder, monkeypatch, *, pad=False, lora=False, **plugin_config):
    """The `tensorrt` back end on the setup's segments, and the library under it."""
    graphs, steps = record_segments(setup, lora, **plugin_config)
    program, plans, library = stand_in_plans(setup, folder, monkeypatch, graphs, steps, lora=lora)
    return TensorRTBackend(setup, program, plans, pad=pad), library


def checked_segments(setup, lora=False, **plugin_config):
    """The graphs and steps, with the references that a build would store."""
    graphs, reader = [], WeightReader(setup.checkpoint, setup.dtype, setup.device)
    with twin_ops(setup.checkpoint, reader, setup.dtype, False) as twin:
        ops = CheckedSegments(twin, graphs.append, PluginChoice(PluginConfig(**plugin_config)))
        return graphs, ops.record(reader.model(), setup.checkpoint.config if lora else None), ops.checks


def farthest(setup, folder, monkeypatch, graphs, steps, checks):
    """What the check of the first run finds."""
    program, plans, _ = stand_in_plans(setup, folder, monkeypatch, graphs, steps)
    monkeypatch.setattr(Plans, "has_kernels", True)  # Compiling ahead needs a whole program.
    embedding = WeightReader(setup.checkpoint, setup.dtype, setup.device).embedding()
    return WarmUp(program, plans, embedding, setup.limits).run(checks, partial(progress, show=False))
