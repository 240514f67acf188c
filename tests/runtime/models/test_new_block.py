"""A block and a family that exist only in this file, in a model whose layers differ from each other."""

import json
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import BlockSpec, Gemm, LayerSpec, Projection
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families import FAMILIES
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.lora.adapter import Adapter, projections
from llmctl.runtime.lora.pool import AdapterPool, rank_bytes
from llmctl.runtime.models.blocks import BLOCKS
from llmctl.runtime.models.blocks.base import Block
from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.weights.linear import Linear
from tests.engine_cases import PROMPTS, setup_for
from tests.tiny_models import reference_model, save_tiny_model

INNER = 24


@dataclass(frozen=True)
class SwitchSpec(BlockSpec):
    """`down(a * b * sigmoid(switch(x)) * gain)`, where `a` and `b` are the halves of one stored matrix."""

    hidden: int
    inner: int

    @property
    def gemms(self):
        half = Projection("mlp.both", self.inner)
        return {
            "switch": Gemm(self.hidden, (Projection("mlp.switch", 1),), adaptable=False),
            "both": Gemm(self.hidden, (half, half)),
            "down": Gemm(self.inner, (Projection("mlp.down", self.hidden),)),
        }

    @property
    def tensors(self):
        return {"mlp.gain": (self.inner,)}

    def split_problem(self, ranks):
        return "does not divide the switch" if self.inner % ranks else None

    def split(self, ranks):
        return replace(self, inner=self.inner // ranks)


@dataclass(frozen=True)
class Multiply(LayerPlugin):
    name = "toy_multiply"

    @property
    def state(self):
        return (f"gain.{self.layer}",)

    def output(self, width, dtype):
        return width // 2, dtype

    def reference(self, out, both, switch, gain):
        out.copy_(torch.mul(*both.chunk(2, 1)) * switch.sigmoid() * gain)

    kernel = reference


@dataclass(frozen=True, eq=False)
class Switch(Block):
    switch: Linear
    both: Linear
    down: Linear
    multiply: Multiply
    input_scale = None

    @classmethod
    def read(cls, spec, reader):
        return cls(*map(reader.linear, spec.gemms), Multiply(reader.index))

    @classmethod
    def constants(cls, spec, reader, rope_table):
        gain = reader.tensor("mlp.gain", (INNER,), (reader.share(spec.inner, INNER),))
        return {f"gain.{reader.index}": gain}

    def forward(self, ops, x):
        switch = ops.linear(ops.keep(x), self.switch)
        return ops.linear(ops.plugin(self.multiply, ops.linear(x, self.both), switch), self.down)


class TorchSwitch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.switch, self.both, self.down = (
            torch.nn.Linear(*shape, bias=False) for shape in ((64, 1), (64, 2 * INNER), (INNER, 64))
        )
        self.gain = torch.nn.Parameter(torch.rand(INNER) + 0.5)

    def forward(self, x):
        return self.down(torch.mul(*self.both(x).chunk(2, -1)) * self.switch(x).sigmoid() * self.gain)


def toy_layer(config, index):
    attention = AttentionSpec.from_config(config, query_gain=config["attention_multiplier"] * 16**0.5)
    return LayerSpec(attention, SwitchSpec(64, INNER) if index else MlpSpec.from_config(config))


def toy_extras(config):
    scales = {f"{kind}_scale": config[f"{kind}_multiplier"] for kind in ("embedding", "residual")}
    return {**scales, "logit_scale": 1 / config["logits_scaling"]}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Its folder, and the same model in `transformers`: a Granite, which has every kind of multiplier."""
    monkeypatch.setitem(FAMILIES, "toy", Family("Toy", toy_layer, extras=toy_extras))
    monkeypatch.setitem(BLOCKS, SwitchSpec, Switch)
    scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
    folder = save_tiny_model(tmp_path / "toy", "granite", attention_multiplier=0.1, **scales)
    model = reference_model(folder)
    model.model.layers[1].mlp = TorchSwitch()
    save_file(model.state_dict(), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "toy", "architectures": ["Toy"]}))
    return folder, model


def logits_of(model):
    with torch.no_grad():
        return torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])


def adapted_state(setup, model):
    """A step whose rows all have an adapter on every target, which is also merged into `model`."""
    factors = {
        name: (torch.randn(2, depth) / 8, torch.randn(width, 2) / 8, 1.5)
        for name, (width, depth) in projections(setup.checkpoint).items()
    }
    for name, (a, b, scaling) in factors.items():
        model.get_submodule(name).weight.data += b @ a * scaling
    pool, state = AdapterPool(setup, 2), prompt_state(setup, PROMPTS)
    pool.load(Adapter(b"", factors), [1, 2])
    owners = torch.ones_like(state["token_ids"])
    columns = torch.tensor([[1, 1], [2, 1]], dtype=torch.int32)
    return {**state, **pool.state, "owners": owners, "sampled_owners": owners, "adapter_columns": columns}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("segments", [False, True])
def test_it_gives_the_logits_of_its_torch_module(toy, lora, segments, tmp_path, monkeypatch):
    model, setup = toy[1], setup_for(toy[0])
    if segments:
        pytest.importorskip("tensorrt_rtx")
        stand_in = pytest.importorskip("tests.tensorrt_stand_in")
        backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch, lora=lora)
    else:
        backend = TorchBackend(setup)
    state = adapted_state(setup, model) if lora else prompt_state(setup, PROMPTS)
    torch.testing.assert_close(backend.forward(state), logits_of(model), atol=1e-4, rtol=1e-4)


def test_adapters_and_costs_follow_from_the_specs(toy):
    setup, tensors = setup_for(toy[0]), load_file(toy[0] / "model.safetensors")
    matrices = {name.removesuffix(".weight"): each for name, each in tensors.items() if "layers" in name}
    matrices = {name: each for name, each in matrices.items() if each.dim() == 2}
    assert setup.checkpoint.config.block_parameters == sum(each.numel() for each in matrices.values())
    del matrices["model.layers.1.mlp.switch"]
    assert projections(setup.checkpoint) == {name: each.shape for name, each in matrices.items()}
    assert rank_bytes(setup) == 4 * sum(sum(each.shape) for each in matrices.values())


def test_ranks_split_each_section_of_a_stored_matrix(toy):
    second = Checkpoint.open(toy[0]).for_rank(1, 2)
    assert [part.rows for part in second.parts(1, "both")] == [slice(12, 24), slice(36, 48)]
    assert second.parts(1, "switch")[0][2:] == (slice(0, 1), slice(0, 64))
    assert second.parts(1, "down")[0][2:] == (slice(0, 64), slice(12, 24))


def test_a_value_used_twice_without_keep_is_caught_when_recording(toy, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    stand_in = pytest.importorskip("tests.tensorrt_stand_in")
    monkeypatch.setattr(stand_in.SegmentOps, "keep", lambda self, x: x)
    with pytest.raises(ValueError, match="used twice"):
        stand_in.record_segments(setup_for(toy[0]))
