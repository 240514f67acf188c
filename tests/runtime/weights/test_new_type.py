"""A weight type and a format that exist only in this file run on every back end."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch

from llmctl.builder.compiler import Compiler, Range
from llmctl.builder.reference import make_probes
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.formats import FORMATS
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.kernels.gemms import GPU_GEMMS
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.weights.activations import UNQUANTIZED, Activations, Fp8PerBlock, Fp8PerToken
from llmctl.runtime.weights.formats import READERS
from llmctl.runtime.weights.linear import Linear
from tests.engine_cases import PROMPTS, setup_for
from tests.format_cases import TWIN, convert, our_logits, reference_logits
from tests.tiny_models import reference_model

CPU, F32 = torch.device("cpu"), torch.float32
INPUTS = {"16-bit": UNQUANTIZED, "token": Fp8PerToken(), "block": Fp8PerBlock(64)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8Linear(Linear):
    OUTPUT_AXES: ClassVar = {"weight": 0, "steps": 0}

    steps: torch.Tensor
    wanted: Activations

    @property
    def activations(self):
        return self.wanted

    def dense(self, dtype=F32):
        return (self.weight * self.steps).to(dtype)


@dataclass(frozen=True, kw_only=True)
class Int8Storage(Storage):
    OWN_TENSORS = ("steps",)

    inputs: str


def declare(config):
    return Int8Storage("toy", "int8", inputs=config["inputs"])


def read(storage, tensors, part, dtype):
    if f"{part.name}.steps" not in tensors:
        return None
    codes = tensors.read(f"{part.name}.weight", part.shape, (part.rows, part.columns))
    steps = tensors.read(f"{part.name}.steps", (part.shape[0], 1), (part.rows,))
    return Int8Linear(part.name, codes, steps=steps, wanted=INPUTS[storage.inputs])


@pytest.fixture(params=INPUTS)
def case(request, tmp_path, monkeypatch):
    """A checkpoint in the new format, and the name of the form in which it wants its inputs."""
    monkeypatch.setitem(FORMATS, "toy", declare)
    monkeypatch.setitem(READERS, "toy", read)

    def to_int8(weight):
        steps = weight.abs().amax(1, keepdim=True) / 127
        codes = (weight / steps).round().to(torch.int8)
        return {"weight": codes, "steps": steps}, codes * steps

    config = {"quant_method": "toy", "inputs": request.param}
    return convert(tmp_path / "model", config, to_int8), request.param


def median_error(logits, expected):
    """A value half way between two FP8 numbers may go to either, which moves the rest of its sequence."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


def test_the_torch_back_end_gives_the_logits_of_transformers(case):
    folder, inputs = case

    def to_fp8(x):
        scales = x.abs().amax(-1, keepdim=True) / 448
        return (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales

    def rounded(module, given):  # The MLP's 96 inputs are a whole block and half of one.
        return torch.cat([to_fp8(block) for block in given[0].split(64 if inputs == "block" else 96, -1)], -1)

    model = reference_model(folder / TWIN)
    for name, module in model.named_modules():
        if name.endswith("_proj") and inputs != "16-bit":
            module.register_forward_pre_hook(rounded)
    assert median_error(our_logits(folder), reference_logits(model)) < 1e-5


def test_onnx_segments_and_the_probes_give_the_same_logits(case, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    stand_in = pytest.importorskip("tests.tensorrt_stand_in")
    setup = setup_for(case[0])
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch)
    assert median_error(backend.forward(prompt_state(setup, PROMPTS)), our_logits(case[0])) < 1e-5
    probes = make_probes(setup.checkpoint, F32, setup.limits, False)
    expected = TorchBackend(setup).forward(prompt_state(setup, probes.prompts))
    assert median_error(probes.logits, expected) < 1e-5
    graph = stand_in.record_segments(setup)[0][1]
    Compiler("tensorrt-rtx", ["sm89"]).compile(graph, [{"tokens": Range(1, 16, 128)}], tmp_path / "plan")
    assert (tmp_path / "plan").stat().st_size


def test_the_gpu_ops_run_it_without_kernels_and_use_those_that_it_registers(monkeypatch):
    torch.manual_seed(0)
    codes, steps, x = torch.randint(-127, 128, (32, 16)).char(), torch.rand(32, 1) / 99, torch.randn(3, 16)
    linear = Int8Linear("", codes, gains=(1.0, 1.0), steps=steps, wanted=UNQUANTIZED)
    y = x @ (codes * steps).T
    torch.testing.assert_close(GpuOps(F32, CPU).linear(x, linear), y)
    if not torch.cuda.is_available():  # Triton's interpreter runs the activation's kernel.
        gated = torch.nn.functional.silu(y[:, :16]) * y[:, 16:]
        torch.testing.assert_close(GpuOps(F32, CPU).gated_linear(x, linear, None), gated)

    class Int8Gemm(GpuGemm):
        def plain(self, x, linear):
            return y

    monkeypatch.setitem(GPU_GEMMS, Int8Linear, Int8Gemm)
    assert GpuOps(F32, CPU).linear(x, linear) is y
