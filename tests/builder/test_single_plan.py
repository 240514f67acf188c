"""The graph with its plugins inside and their `IPluginV3` binding, as far as they run without its builder."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from llmctl.builder.compiler import Compiler, Range
from llmctl.builder.graph import ONNX_TYPES, PLUGIN_DOMAIN
from llmctl.builder.whole import WholeOps
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.tensorrt import plugin as tensorrt_plugin
from llmctl.runtime.backends.tensorrt.backend import TensorRTBackend
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.paged_attention import PagedAttention
from tests.engine_cases import FAMILIES, PROMPTS, setup_for
from tests.lora_cases import assert_same_tokens_as_torch

ATTENTION = PagedAttention(2**31 + 5, 4, 2, 16, k_gain=1.1, output_scale=0.3)


@pytest.fixture
def trt(monkeypatch):
    """Full TensorRT's real plugin classes and registry. On a CPU, addresses are the host's."""
    module = pytest.importorskip("tensorrt_lean")
    memory_at = pytest.importorskip("tests.tensorrt_stand_in").memory_at
    tensorrt_plugin.register_plugins(module)
    monkeypatch.setattr(tensorrt_plugin, "_bytes_at", lambda *place: torch.from_numpy(memory_at(*place)))
    monkeypatch.setattr(tensorrt_plugin, "_on_stream", lambda handle: nullcontext())
    return module


def create(trt, name, values, namespace="llmctl", version="1"):
    """A plugin from the registry, with fields typed as TensorRT's ONNX parser types them."""
    creator = trt.get_plugin_registry().get_creator(name, version, namespace)
    kinds = {trt.PluginFieldType.INT64: np.int64, trt.PluginFieldType.FLOAT32: np.float32}
    arrays = [(field, np.array([values[field.name]], kinds[field.type])) for field in creator.field_names]
    fields = [trt.PluginField(field.name, array, field.type) for field, array in arrays]
    return creator.create_plugin(name, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)


def describe(trt, tensor):
    names = {dtype: name for name, dtype in tensorrt_plugin.TORCH_TYPES.items()}
    return SimpleNamespace(dims=trt.Dims(tensor.shape), type=getattr(trt.DataType, names[tensor.dtype]))


def test_a_plugin_survives_cloning_and_serializing(trt):
    built = create(trt, "paged_attention", asdict(ATTENTION))
    assert asdict(built.plugin) == pytest.approx(asdict(ATTENTION), rel=1e-7)
    clone = built.clone().attach_to_context(None)
    creator = trt.get_plugin_registry().get_creator(
        clone.plugin_name, clone.plugin_version, clone.plugin_namespace
    )
    loaded = creator.create_plugin("layer", clone.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    assert loaded.plugin == built.plugin
    assert loaded.plugin.layer == 2**31 + 5
    for capability, interface in (("CORE", "Core"), ("BUILD", "Build"), ("RUNTIME", "Runtime")):
        found = loaded.get_capability_interface(getattr(trt.PluginCapabilityType, capability))
        assert isinstance(found, getattr(trt, f"IPluginV3One{interface}"))


def test_the_binding_implements_tensorrts_methods_and_no_others(trt):
    binding = type(create(trt, "paged_attention", asdict(ATTENTION)))
    own = {name for name in vars(binding) if not name.startswith("_")}
    theirs = {name for base in binding.__bases__ for name in dir(base) if callable(getattr(base, name))}
    optional = {"destroy", "get_valid_tactics", "get_workspace_size"}
    assert own == {name for name in theirs if not name.startswith("_")} - optional


@pytest.mark.parametrize(("scale", "output"), [(0.3, "FP8"), (0.0, "BF16")])
def test_one_format_is_offered(scale, output, trt):
    binding = create(trt, "paged_attention", asdict(replace(ATTENTION, output_scale=scale)))

    def tensor(kind, layout="LINEAR"):
        desc = SimpleNamespace(type=getattr(trt.DataType, kind), format=SimpleNamespace(name=layout))
        return SimpleNamespace(desc=desc)

    kinds = ("FLOAT", "HALF", "BF16", "FP8", "INT8")
    assert [k for k in kinds if binding.supports_format_combination(1, [tensor("BF16"), tensor(k)], 1)] == [
        output
    ]
    assert binding.supports_format_combination(0, [tensor("BF16")], 1)
    assert not binding.supports_format_combination(0, [tensor("BF16", "CHW4")], 1)


def test_enqueue_outside_a_step_touches_no_memory(trt):
    x, out = torch.ones(2, 128), torch.ones(2, 64)
    binding = create(trt, "paged_attention", asdict(replace(ATTENTION, output_scale=0.0)))
    binding.enqueue([describe(trt, x)], [describe(trt, out)], [x.data_ptr()], [out.data_ptr()], 0, 0)
    assert out.eq(1).all()


class EvaluatedPlan:
    """Runs the one graph with `onnx.reference`, and each plugin node through the binding's `enqueue`."""

    weight_bytes, stream = 0, nullcontext

    def __init__(self, trt, graph):
        class paged_attention(OpRun):
            op_domain = PLUGIN_DOMAIN

            def _run(self, *arrays, plugin_namespace, plugin_version, **fields):
                binding = create(trt, self.op_type, fields, plugin_namespace, plugin_version)
                types = {
                    onnx.helper.tensor_dtype_to_np_dtype(kind): dtype for dtype, kind in ONNX_TYPES.items()
                }
                inputs = [torch.tensor(each.view(np.uint8)).view(types[each.dtype]) for each in arrays]
                width, dtype = binding.plugin.output(inputs[0].shape[1], inputs[0].dtype)
                out = torch.empty(len(inputs[0]), width, dtype=dtype)
                descs, addresses = [describe(trt, x) for x in inputs], [x.data_ptr() for x in inputs]
                binding.enqueue(descs, [describe(trt, out)], addresses, [out.data_ptr()], 0, 0)
                kind = onnx.helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype])
                return (out.view(torch.uint8).numpy().view(kind),)

        class lora(paged_attention):
            pass

        class all_reduce(paged_attention):
            pass

        onnx.checker.check_model(graph.to_onnx())
        self._evaluator = ReferenceEvaluator(graph.to_onnx(), new_ops=[paged_attention, lora, all_reduce])

    def run(self, plan, inputs, outputs):
        with np.errstate(all="ignore"):
            (logits,) = self._evaluator.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        outputs["logits"].copy_(torch.from_numpy(logits))

    def save_kernels(self):
        pass


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_one_graph_gives_the_torch_back_ends_logits_and_cache(family, fp8, trt, checkpoints):
    setup = setup_for(checkpoints(family, fp8))
    ops = WholeOps(setup.dtype)
    step = ops.record(WeightReader(setup.checkpoint, setup.dtype, setup.device).model())
    backend = TensorRTBackend(setup, Program(max_rows=128, steps=[step]), EvaluatedPlan(trt, ops.graph))
    rows = {"sample_rows": torch.tensor([29, 0, 1, 7, 28, 27, 0], dtype=torch.int32)}
    states = [prompt_state(setup, PROMPTS) | rows for _ in range(2)]
    for state in states:
        state["cache.0"].view(torch.uint8).zero_()
    logits, expected = backend.forward(states[0]), TorchBackend(setup).forward(states[1])
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5
    assert errors.max() < (0.2 if fp8 else 1e-5)
    cache, expected_cache = (state["cache.0"].float() for state in states)
    assert (cache - expected_cache).norm() < 0.01 * expected_cache.norm()


@pytest.mark.parametrize("fp8", [False, True])
def test_the_one_graph_applies_adapters(fp8, trt, checkpoints, tmp_path):
    def make_backend(setup):
        ops, model = WholeOps(setup.dtype), WeightReader(setup.checkpoint, setup.dtype, setup.device).model()
        step = ops.record(model, setup.checkpoint.config)
        program = Program(max_rows=128, steps=[step], takes_adapters=True)
        return TensorRTBackend(setup, program, EvaluatedPlan(trt, ops.graph))

    assert_same_tokens_as_torch(checkpoints("llama", fp8), make_backend, tmp_path)


def test_a_ranks_one_graph_calls_the_all_reduce_plugin(trt, checkpoints, monkeypatch):
    monkeypatch.setattr(
        "torch.distributed.all_reduce", lambda x: x.mul_(2)
    )  # As if the other rank were alike.
    setup = setup_for(setup_for(checkpoints()).checkpoint.for_rank(0, 2))
    ops, prompts = WholeOps(setup.dtype), [PROMPTS[1]]
    step = ops.record(WeightReader(setup.checkpoint, setup.dtype, setup.device).model())
    assert sum(node.op_type == "all_reduce" for node in ops.graph.nodes) == 5
    backend = TensorRTBackend(setup, Program(max_rows=128, steps=[step]), EvaluatedPlan(trt, ops.graph))
    expected = TorchBackend(setup).forward(prompt_state(setup, prompts))
    torch.testing.assert_close(backend.forward(prompt_state(setup, prompts)), expected, atol=1e-4, rtol=1e-4)


def test_tensorrt_compiles_all_of_the_one_graph_but_its_plugins(checkpoints, tmp_path):
    pytest.importorskip("tensorrt_rtx")

    class WithoutPlugins(WholeOps):
        def plugin(self, plugin, x):
            half = self.graph.multi_node("Split", [x.name], 2, axis=1, num_outputs=2)[0]
            return self.narrow(
                self.graph.cast(half, x.dtype, torch.float32), x.width // 2, plugin.output_scale
            )

    setup, ops = setup_for(checkpoints("qwen2", True), torch.bfloat16), WithoutPlugins(torch.bfloat16)
    ops.record(WeightReader(setup.checkpoint, setup.dtype, setup.device).model())
    profile = {"tokens": Range(1, 16, 128), "samples": Range(1, 16, 128)}
    Compiler("tensorrt-rtx", ["sm89"]).compile(ops.graph, [profile], tmp_path / "plan")
    assert (tmp_path / "plan").stat().st_size > setup.checkpoint.config.block_parameters
