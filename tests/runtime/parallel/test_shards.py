"""What needs no second process: who holds what, which sizes are refused, and how steps travel."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from llmctl import LLM
from llmctl.bench.ceiling import Rates
from llmctl.builder import build_engine
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.engine.ranks import engine_of, job_for
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.host import machine
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.parallel.steps import StepCodec
from llmctl.runtime.scheduler.headroom import Headroom
from llmctl.runtime.weights.tensors import StoredTensors
from tests.engine_cases import recipe_for
from tests.runtime.helpers import generate, random_prompts, start
from tests.tiny_models import save_tiny_model


def shaped(heads, kv_heads, inner=96, vocab=272):
    keys = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": inner}
    keys |= {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "head_dim": 2,
    }
    return Checkpoint(Path(), ModelConfig.from_dict(keys), "none", "none", None)


@given(st.sampled_from([1, 2, 3, 4, 8]), st.integers(1, 8), st.integers(2, 16), st.integers(16, 999))
def test_ranks_hold_everything_once_and_the_keys_of_their_queries(kv_heads, group, size, vocab):
    assume(kv_heads * group % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0))
    whole = shaped(kv_heads * group, kv_heads, 3 * size, vocab)
    held = {"tokens": [], "queries": [], "inner": []}
    for rank in whole.split(size):
        (q, k, v), (out,), (gate, up), (down,) = (
            rank.parts(0, name) for name in whole.config.layers[0].gemms
        )
        assert (q.rows, k.rows, gate.rows, up.rows) == (out.columns, v.rows, down.columns, down.columns)
        heads, keys = (range(999)[part.rows][::2] for part in (q, k))
        assert (len(heads), len(keys)) == (
            rank.config.cache_specs[0].num_heads,
            rank.config.cache_specs[0].num_kv_heads,
        )
        own_group = len(heads) // len(keys)
        assert [keys[n // own_group] // 2 for n in range(len(heads))] == [
            head // 2 // group for head in heads
        ]
        for name, part in zip(held, (rank.vocabulary_part("lm_head"), q, gate), strict=True):
            assert part.rows.start < part.rows.stop
            held[name] += range(part.rows.start, part.rows.stop)
    assert list(held.values()) == [list(range(n)) for n in (vocab, 2 * kv_heads * group, 3 * size)]


def test_a_rank_reads_only_its_share_of_each_matrix(tiny_llama, monkeypatch):
    shares, read = {}, StoredTensors.read

    def noted(self, name, shape, *block):
        tensor = read(self, name, shape, *block)
        if len(shape) == 2:
            shares[name.split(".")[-2]] = tensor.numel() / np.prod(shape)
        return tensor

    monkeypatch.setattr(StoredTensors, "read", noted)
    list(
        WeightReader(Checkpoint.open(tiny_llama).for_rank(1, 4), torch.float32, torch.device("cpu"))
        .model()
        .layers
    )
    expected = dict.fromkeys(("q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"), 1 / 4)
    assert shares == {**expected, "k_proj": 1 / 2, "v_proj": 1 / 2, "embed_tokens": 4 / 17, "lm_head": 4 / 17}


@pytest.mark.parametrize(
    ("shape", "size", "words"),
    [
        ((9, 3, 1536), 2, "does not divide the model's 9 attention heads; .* are 1, 3$"),
        ((12, 3), 2, "3 key-value heads .* are 1, 3, 6, 12$"),
        ((8, 2, 100), 8, "intermediate size of 100; .* are 1, 2, 4$"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(shape, size, words):
    with pytest.raises(InputError, match=words):
        shaped(*shape).split(size)


def test_it_is_refused_before_weights_are_fetched(tiny_llama, monkeypatch):
    asked = []
    monkeypatch.setattr(
        hub, "fetch_model", lambda model, *, weights, **_: asked.append(weights) or tiny_llama
    )
    with pytest.raises(InputError, match="4 attention heads"):
        LLM("some/model", tensor_parallel_size=3, quantization="fp8")
    assert asked == [False]


@pytest.mark.parametrize(
    "command", [["run", "Hello"], ["build"], ["quantize"], ["bench"]], ids=lambda c: c[0]
)
def test_commands_refuse_it_before_torch_is_imported(command, tiny_llama):
    flags = ["--model", str(tiny_llama), "--set", "build.tensor_parallel_size=3"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "llmctl", *command, *flags], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "4 attention heads" in done.stderr
    assert command == ["bench"] or " torch\n" not in done.stderr


def under_torchrun(monkeypatch, size, local_size):
    values = {"TORCHELASTIC_RUN_ID": "none", "RANK": 0, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
    for name, value in {
        **values,
        "MASTER_PORT": 0,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": local_size,
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("world", "words"),
    [
        (None, "needs 8 GPUs on this machine, and it has 2"),
        ((8, 4), "needs 4 GPUs on this machine, and it has 2"),
        ((4, 2), "torchrun has started 4 ranks, but build.tensor_parallel_size is 8"),
    ],
)
def test_too_few_gpus_or_processes_are_refused_before_the_model_is_read(world, words, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "gpu_count", lambda: 2)
    if world:
        under_torchrun(monkeypatch, *world)
    with pytest.raises(InputError, match=words):
        LLM(tmp_path, tensor_parallel_size=8)


def test_a_step_arrives_whole_and_a_decode_step_is_small(tiny_llama, monkeypatch):
    executor = start(tiny_llama, build={"tokens_per_block": 16})
    packer, unpacker = (StepCodec(executor.setup.limits) for _ in range(2))
    sizes, forward = [], Runner.forward

    def through_bytes(self, step):
        payload = packer.pack(step)
        sizes.append(len(payload))
        arrived = unpacker.unpack(payload)
        for name in {field.name for field in fields(step)} - {"tables", "settings"}:
            assert repr(getattr(arrived, name)) == repr(getattr(step, name))
        forward(self, arrived)

    prompts, params = random_prompts([150, 7, 33, 90]), {"max_tokens": 20, "temperature": 1, "seed": 3}
    expected = generate(start(tiny_llama, build={"tokens_per_block": 16}), prompts, **params)
    monkeypatch.setattr(Runner, "forward", through_bytes)
    found = generate(executor, prompts, **params)
    assert [each.outputs[0].token_ids for each in found] == [each.outputs[0].token_ids for each in expected]
    assert max(sizes[1:]) < 1200 < executor.executor.scheduler.cache.tables.nbytes / 100


def test_the_tightest_rank_sizes_the_cache():
    assert Headroom.least([Headroom(80, 3, 50), Headroom(79, 2, 60)]) == Headroom(79, 3, 50)


def test_the_ceiling_grows_with_the_devices():
    assert Rates(1, 2, 3, "measured").times(4) == Rates(4, 8, 12, "measured")


def test_a_machine_without_rank_0s_folder_uses_its_own_only_if_it_is_the_same(tiny_llama, tmp_path):
    recipe = recipe_for(tiny_llama, backend="torch")
    ours, copy = (build_engine(recipe, tiny_llama, tmp_path / name) for name in ("ours", "copy"))
    other = build_engine(recipe, save_tiny_model(tmp_path / "model", seed=1), tmp_path / "other")
    job = job_for(ours, recipe)
    assert engine_of(job, lambda recipe: other).folder == ours.folder
    for folder in (tmp_path / "unseen", other.folder):
        job = msgspec.structs.replace(job, folder=bytes(folder))
        assert engine_of(job, lambda recipe: copy) is copy
        with pytest.raises(InputError, match="not the one that rank 0 runs; copy"):
            engine_of(job, lambda recipe: other)
