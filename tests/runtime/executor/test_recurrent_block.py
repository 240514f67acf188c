"""A mixer with a recurrent state that exists only in this file. The scheduler knows nothing but its spec."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from llmctl import InputError
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import Gemm, LayerSpec, MixerSpec, Projection
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.cache_specs import RecurrentState, StateTensor
from llmctl.runtime.checkpoint.families import FAMILIES
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.models.blocks import BLOCKS
from llmctl.runtime.models.blocks.base import Mixer
from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.weights.linear import Linear
from tests.runtime.helpers import NGRAM, generate, random_prompts, start
from tests.tiny_models import reference_model, save_tiny_model

CPU, WIDTH, DECAY = torch.device("cpu"), 24, 0.97


@dataclass(frozen=True)
class EchoSpec(MixerSpec):
    """`out(tanh(state))`, where each token adds `in(x)` to the decayed state."""

    hidden: int
    cache = RecurrentState((StateTensor("echo", (WIDTH,)),))

    @property
    def gemms(self):
        return {
            "echo_in": Gemm(self.hidden, (Projection("self_attn.into", WIDTH),)),
            "echo_out": Gemm(WIDTH, (Projection("self_attn.out", self.hidden),)),
        }


@dataclass(frozen=True)
class Scan(LayerPlugin):
    name = "toy_scan"

    @property
    def state(self):
        return *(f"{name}.{self.layer}" for name in ("echo", "state_decodes", "state_chunks")), "positions"

    def reference(self, out, x, states, decodes, chunks, positions):
        out.zero_()
        for first, rows, kept, slot in [*([row, 1, 1, slot] for row, slot in enumerate(decodes)), *chunks]:
            value = states[slot].clone() if positions[first] else torch.zeros(WIDTH)
            for row in range(first, first + rows):
                value = DECAY * value + x[row]
                out[row] = value.tanh()
                if row < first + kept:
                    states[slot] = value

    kernel = reference


@dataclass(frozen=True, eq=False)
class Echo(Mixer):
    into: Linear
    out: Linear
    scan: Scan
    input_scale = None

    @classmethod
    def read(cls, spec, reader):
        return cls(*map(reader.linear, spec.gemms), Scan(reader.index))

    def forward(self, ops, x):
        return ops.plugin(self.scan, ops.linear(x, self.into))

    def project(self, ops, x):
        return ops.linear(x, self.out)


class TorchEcho(torch.nn.Module):
    """The same as one matrix over the whole text, with no state."""

    def __init__(self):
        super().__init__()
        self.into, self.out = torch.nn.Linear(64, WIDTH, bias=False), torch.nn.Linear(WIDTH, 64, bias=False)
        self.out.weight.data *= 8

    def forward(self, hidden_states, **_):
        places = torch.arange(hidden_states.shape[1])
        weights = (DECAY ** (places[:, None] - places).clamp(min=0)).tril()
        return self.out((weights @ self.into(hidden_states)).tanh()), None


def toy_layer(config, index):
    mixer = EchoSpec(64) if index in config["echo_layers"] else AttentionSpec.from_config(config)
    return LayerSpec(mixer, MlpSpec.from_config(config))


@pytest.fixture(params=[[0], [0, 1]], ids=["hybrid", "recurrent"])
def toy(request, tmp_path, monkeypatch):
    """Its folder, and the same model in `transformers`."""
    monkeypatch.setitem(FAMILIES, "toy", Family("Toy", toy_layer))
    monkeypatch.setitem(BLOCKS, EchoSpec, Echo)
    folder = save_tiny_model(tmp_path, vocab_size=32, eos_token_id=None)
    model = reference_model(folder)
    for index in request.param:
        model.model.layers[index].self_attn = TorchEcho()
    save_file(model.state_dict(), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    own = {"model_type": "toy", "architectures": ["Toy"], "echo_layers": request.param}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return folder, model


@torch.no_grad()
def assert_greedy(model, requests):
    for request in requests:
        prompt, tokens = request.prompt_token_ids, request.outputs[0].token_ids
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0]
        assert logits[len(prompt) - 1 :].argmax(1).tolist() == tokens


TIGHT = {
    "kv_cache_config": {"max_tokens": 128},
    "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
}


@pytest.mark.parametrize("runtime", [{}, TIGHT, NGRAM])
def test_chunks_preemption_and_drafts_change_nothing(toy, runtime):
    build = {"max_num_tokens": 40 if "speculative_config" in runtime else 7, "tokens_per_block": 16}
    executor = start(toy[0], device=CPU, build=build | {"max_batch_size": 4}, runtime=runtime)
    assert_greedy(toy[1], generate(executor, random_prompts([1, 40, 17, 33, 5], 32), max_tokens=40))
    has_attention = not isinstance(toy[1].model.layers[1].self_attn, TorchEcho)
    assert (executor.executor.scheduler.num_preemptions > 0) == (runtime is TIGHT and has_attention)


def test_a_chats_next_turn_starts_from_a_snapshot(toy):
    executor = start(toy[0], device=CPU, build={"tokens_per_block": 16, "max_batch_size": 2})
    (first,) = generate(executor, random_prompts([40], 32), max_tokens=30)
    turns = [[*first.prompt_token_ids, *first.outputs[0].token_ids, 3], [*first.prompt_token_ids, 3]]
    later = generate(executor, turns, max_tokens=8)
    assert [request.cached_tokens for request in later] == [64, 32]
    assert_greedy(toy[1], later)


def test_beams_each_keep_their_own_state(toy):
    executor, (prompt,) = start(toy[0], device=CPU, build={"max_beam_width": 3}), random_prompts([9], 32)
    (request,) = generate(executor, [prompt], max_tokens=10, beam_width=3, n=3)
    expected = toy[1].generate(
        torch.tensor([prompt]), max_new_tokens=10, num_beams=3, num_return_sequences=3, use_cache=False
    )
    assert [output.token_ids for output in request.outputs] == expected[:, 9:].tolist()


def test_branching_drafts_are_refused(toy):
    with pytest.raises(InputError, match="recurrent layers can't follow; use decoding_type: NGram"):
        start(toy[0], device=CPU, runtime={"speculative_config": {"decoding_type": "Lookahead"}})
