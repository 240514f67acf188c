"""LoRA adapters, against PEFT."""

import json
import logging
import random
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl import LLM, InputError, LoRARequest, SamplingParams
from llmctl.quant.smoothing import finish_awq
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.lora.adapter import random_adapter
from tests.engine_cases import BUILD, tiny_checkpoint, tiny_int4
from tests.format_cases import tiny_gptq
from tests.lora_cases import KINDS, generate_with, logit_errors, peft_model, save_adapter
from tests.runtime.fake_runner import FakeRunner, fake_executor
from tests.runtime.helpers import random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy, save_tiny_model

KEYS = {"dtype": "float32", "build": BUILD, "device": torch.device("cpu")}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny_llama, parent / name, seed, **KINDS[name]) for seed, name in enumerate(KINDS)]


@pytest.mark.parametrize("base", ["llama", "qwen3", "gemma3_text", "fp8", tiny_int4, tiny_gptq])
def test_a_mixed_batch_has_pefts_logits(base, tmp_path):
    folder, fp8 = tmp_path / "model", base == "fp8"
    folder = base(folder) if callable(base) else tiny_checkpoint(folder, "llama" if fp8 else base, fp8=fp8)
    if fp8:
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    requests = [None, *(save_adapter(folder, tmp_path / name, **KINDS[name]) for name in KINDS)]
    found = logit_errors(start(folder, **KEYS), folder, requests)
    for request, (errors, effect) in zip(requests, found, strict=True):
        # In FP8, a value on a boundary may round the other way, and its row with it.
        assert (errors.median() if fp8 else errors.max()) < (5e-3 if fp8 else 1e-4)
        assert request is None or effect > 0.02


def test_an_adapter_for_the_original_model_suits_one_that_awq_has_smoothed(tiny_llama, adapters, tmp_path):
    """As in an AWQ export, factors move from the projections into the norms, but nothing is rounded."""
    folder, (prompt,) = shutil.copytree(tiny_llama, tmp_path / "model"), random_prompts([20])
    tensors, factors = load_file(folder / "model.safetensors"), torch.linspace(0.2, 5, 64)
    for name in tensors:
        if name.endswith("layernorm.weight"):
            tensors[name] = tensors[name] * factors
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            tensors[name] = tensors[name] / factors
    for layer in range(2):  # Down's smoothing goes into up's weights, as no scales are applied here.
        mlp, smoothing = f"model.layers.{layer}.mlp", torch.linspace(0.2, 5, 96)
        tensors[f"{mlp}.up_proj.weight"] *= smoothing[:, None]
        tensors[f"{mlp}.up_proj.weight_scale"] = torch.ones(96, 1)  # Without one, it counts as excluded.
        tensors[f"{mlp}.down_proj.weight"] = tensors[f"{mlp}.down_proj.weight"] / smoothing
        tensors[f"{mlp}.down_proj.pre_quant_scale"] = smoothing
    save_file(tensors, tmp_path / "smoothed")
    (tmp_path / "smoothed").replace(folder / "model.safetensors")
    expected = [reference_greedy(peft_model(tiny_llama, adapters[0]), prompt, 8)]
    assert tokens_of(generate_with(start(folder, **KEYS), [prompt], adapters[:1], max_tokens=8)) != expected
    finish_awq(Checkpoint.open(tiny_llama), Checkpoint.open(folder))
    assert tokens_of(generate_with(start(folder, **KEYS), [prompt], adapters[:1], max_tokens=8)) == expected


def test_nothing_leaks_between_adapters_through_the_prefix_cache(tiny_llama, adapters):
    executor, (prompt,) = start(tiny_llama, **KEYS), random_prompts([70])
    order = [None, adapters[0], None, adapters[1], adapters[0]]
    outputs = [generate_with(executor, [prompt], [request], max_tokens=8)[0] for request in order]
    assert tokens_of(outputs) == [reference_greedy(peft_model(tiny_llama, each), prompt, 8) for each in order]
    assert [output.cached_tokens >= 64 for output in outputs] == [False, False, True, False, True]
    assert len(set(map(tuple, tokens_of(outputs)))) == 3


@pytest.mark.parametrize(
    "runtime",
    [
        {"max_loras": 1},
        {
            "peft_cache_config": {
                "num_device_module_layer": 14,
                "max_adapter_size": 20,
                "optimal_adapter_size": 4,
            }
        },
        {"speculative_config": {"decoding_type": "Lookahead"}},
        {
            "kv_cache_config": {"max_tokens": 96},
            "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        },
    ],
)
def test_adapters_take_turns_and_give_the_same_tokens(runtime, tiny_llama, adapters):
    requests, prompts = [*adapters, None, *adapters[::-1]], random_prompts([5, 20, 9, 1, 30, 7, 14, 3, 11])
    expected = tokens_of(generate_with(start(tiny_llama, **KEYS), prompts, requests, max_tokens=20))
    executor = start(tiny_llama, runtime=runtime, **KEYS)
    assert tokens_of(generate_with(executor, prompts, requests, max_tokens=20)) == expected
    assert (executor.executor.scheduler.adapters.num_loads > 4) == ("peft_cache_config" in runtime)


def test_beams_keep_their_adapter(tiny_llama, adapters):
    executor = start(tiny_llama, **{**KEYS, "build": {**BUILD, "max_beam_width": 3}})
    (output,) = generate_with(executor, [[5, 6, 7]], adapters[:1], max_tokens=8, beam_width=3)
    ids = torch.tensor([[5, 6, 7]])
    expected = peft_model(tiny_llama, adapters[0]).generate(input_ids=ids, num_beams=3, max_new_tokens=8)
    assert output.outputs[0].token_ids == expected[0, 3:].tolist()
    assert not executor.executor.scheduler.adapters.in_use


@pytest.mark.parametrize("seed", range(8))
def test_every_step_finds_its_adapters_in_their_rows(seed):
    rng, rows = random.Random(seed), {}

    class Checking(FakeRunner):
        def forward(self, step):
            if step.adapters:
                for adapter, places in step.adapters.loads:
                    assert 0 < places.min() <= places.max() <= executor.memory_plan.adapters.num_ranks
                    rows.update({place: (adapter, rank) for rank, place in enumerate(places)})
                assert step.adapters.owners.max() <= 3
                by_slot = {each.slot: each.adapter for each in executor.executor.scheduler.running}
                for slot, owner in zip(step.slots, step.adapters.owners, strict=True):
                    adapter, found = (
                        by_slot[slot],
                        [rows[row] for row, own in step.adapters.columns if own == owner],
                    )
                    assert found == [(adapter, rank) for rank in range(adapter.rank if adapter else 0)]
            super().forward(step)

    cache = {
        "max_adapter_size": 12,
        "optimal_adapter_size": rng.choice([1, 4, 5]),
        "num_device_module_layer": 25,
    }
    policy = {"context_chunking_policy": rng.choice(["EQUAL_PROGRESS", "FIRST_COME_FIRST_SERVED"])}
    runtime = {"max_loras": 3, "peft_cache_config": cache, "scheduler_config": policy}
    executor = fake_executor(
        {"max_batch_size": 6, "max_num_tokens": 8, "max_seq_len": 40}, runtime, runner_type=Checking
    )
    adapters = [None, *(random_adapter(executor.setup.checkpoint, rng.randint(1, 12), n) for n in range(9))]
    requests = []
    while len(requests) < 80 or executor.has_work:
        if len(requests) < 80 and rng.random() < 0.5:
            params = SamplingParams(max_tokens=rng.randint(1, 9))
            requests.append(executor.submit([3] * rng.randint(1, 20), params, rng.choice(adapters)))
        if requests and rng.random() < 0.1:
            executor.cancel(rng.choice(requests[-8:]))
        executor.step()
    assert all(request.finished for request in requests)
    assert executor.executor.scheduler.adapters.num_loads > 9
    assert not executor.executor.scheduler.adapters.in_use


def test_the_device_cache_drops_the_least_recently_used():
    cache = {"max_adapter_size": 8, "num_device_module_layer": 28}
    executor, loads = fake_executor({"max_seq_len": 40}, {"peft_cache_config": cache}), []
    adapters = [random_adapter(executor.setup.checkpoint, 8, seed) for seed in range(3)]
    for number in (0, 1, 0, 2, 0, 1):
        executor.submit([3], SamplingParams(max_tokens=1), adapters[number])
        while executor.has_work:
            executor.step()
        loads.append(executor.executor.scheduler.adapters.num_loads)
    assert loads == [1, 2, 2, 3, 3, 4]


def test_the_device_caches_size_follows_its_keys():
    def plan(**cache):
        return fake_executor({"max_seq_len": 40}, {"peft_cache_config": cache}).memory_plan

    row_bytes = 2 * 7 * 16 * 4  # Layers, projections, A and B, float32.
    assert plan(device_cache_percent=40.5 * row_bytes / 2**40).adapters.num_ranks == 40
    assert (
        plan(device_cache_percent=40.5 * row_bytes / 2**40, optimal_adapter_size=16).adapters.num_ranks == 32
    )
    assert "adapters 112.00 KiB for 128 ranks" in str(plan(num_device_module_layer=28))
    small = fake_executor({"max_seq_len": 40}, {"peft_cache_config": {"num_device_module_layer": 2}})
    for rank, key in ((9, "num_device_module_layer"), (65, "max_adapter_size")):
        with pytest.raises(InputError, match=f"rank {rank}.*{key}"):
            small.submit([3], SamplingParams(), random_adapter(small.setup.checkpoint, rank, 0))


@pytest.mark.parametrize("limit", [{"host_cache_size": 70_000}, {"num_host_module_layer": 2}])
def test_the_host_cache_drops_the_least_recently_used(limit, tiny_llama, adapters, tmp_path):
    library, reads = start(tiny_llama, runtime={"peft_cache_config": limit}, **KEYS).adapters, []
    copies = [shutil.copytree(adapters[0].lora_path, tmp_path / name) for name in "abc"]  # 30 kB each.
    for number in (0, 1, 0, 2, 0, 1):
        library.get(LoRARequest("any", 1, copies[number]))
        reads.append(library.num_reads)
    assert reads == [1, 2, 2, 3, 3, 4]


def test_closing_lets_go_of_the_adapters(tiny_llama, adapters):
    executor = start(tiny_llama, **KEYS)
    generate_with(executor, [[1]], adapters[:1], max_tokens=2)
    kept = weakref.ref(executor.adapters.get(adapters[0]))
    assert kept()
    executor.close()
    assert kept() is None


def test_adapters_are_known_by_content_and_found_by_name(tiny_llama, adapters, tmp_path, caplog):
    idle = ["num_put_workers", "num_ensure_workers", "num_copy_streams"]
    idle += ["max_pages_per_block_host", "max_pages_per_block_device"]
    cache = {"lora_prefetch_dir": str(adapters[0].lora_path.parent), **dict.fromkeys(idle, 4)}
    with caplog.at_level(logging.WARNING):
        library = start(tiny_llama, runtime={"peft_cache_config": cache}, **KEYS).adapters
    assert [key for key in idle if f"peft_cache_config.{key} has no effect" not in caplog.text] == []
    first = library.get(LoRARequest("all", 77))
    assert (first, library.num_reads) == (library.get(LoRARequest("other", 77)), len(KINDS))
    with pytest.raises(InputError, match="'new' is not known"):
        library.get(LoRARequest("new", 78))
    copy = LoRARequest("copy", 5, shutil.copytree(adapters[0].lora_path, tmp_path / "copy"))
    assert library.get(copy).digest == first.digest
    edit_config(copy.lora_path, lora_alpha=16)
    assert library.get(copy).digest != first.digest


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, backend="torch", dtype="float32", build=BUILD) as llm:
        yield llm


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "saved modules"),
        ({"target_modules": ["q_proj", "lm_head"]}, r"lm_head\.lora_.\.weight can't be applied"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, r"embed_tokens\.lora_embedding_. can't be applied"),
        ({"init_lora_weights": "pissa"}, "pissa.*changes the base model"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
)
def test_what_cannot_be_applied_is_refused(config, message, llm, tiny_llama, tmp_path):
    request = save_adapter(tiny_llama, tmp_path, **{"target_modules": ["q_proj"], **config})
    with pytest.raises(InputError, match=message):
        llm.generate(["a", "b"], lora_request=request)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"intermediate_size": 128}, r"down_proj has shape \(64, 128\), and this model's \(64, 96\)"),
        ({"num_hidden_layers": 3}, r"this one has no model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"it has no model\.layers\.1"),
    ],
)
def test_an_adapter_for_another_model_is_refused(shape, message, llm, tmp_path):
    request = save_adapter(save_tiny_model(tmp_path / "model", **shape), tmp_path / "adapter", **KINDS["all"])
    with pytest.raises(InputError, match=f"for another model.*{message}"):
        llm.generate("a", lora_request=request)


def test_a_damaged_adapter_fails_alone(llm, adapters, tmp_path):
    folders = [shutil.copytree(adapters[0].lora_path, tmp_path / name) for name in "abcde"]
    files = [folder / "adapter_model.safetensors" for folder in folders]
    tensors = load_file(adapters[0].lora_path / files[0].name)
    save_file({**tensors, min(tensors): tensors[min(tensors)] * torch.nan}, files[0])
    save_file({name: tensors[name] for name in sorted(tensors)[1:]}, files[1])
    files[2].write_text("version https://git-lfs.github.com/spec/v1")
    edit_config(folders[3], r=5)
    edit_config(folders[4], use_some_later_variant=True)
    requests = [LoRARequest("x", 1, folder) for folder in (*folders, tmp_path / "absent")]
    *failed, good = llm.generate(["a"] * 7, lora_request=[*requests, adapters[0]])
    causes = ["NaN", "lacks a matching", "git lfs", "says 5", "use_some_later_variant", "no such folder"]
    assert [cause in output.error for cause, output in zip(causes, failed, strict=True)] == [True] * 6
    assert good.outputs[0].text == "".join(delta.text for delta in llm.stream("a", lora_request=adapters[0]))
    assert good.outputs[0].token_ids != llm.generate("a").outputs[0].token_ids
