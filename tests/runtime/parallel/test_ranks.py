"""Real processes against one rank. Starting them is slow, so the cases of each size share theirs."""

import functools
import logging
from contextlib import closing

import psutil
import pytest

from llmctl.bench.benchmark import run_benchmark
from llmctl.builder import build_engine
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.runtime.parallel.spawn import spawn
from llmctl.runtime.scheduler.params import SamplingParams
from tests.engine_cases import FAMILIES, PROMPTS, recipe_for, tiny_checkpoint
from tests.format_cases import tiny_awq, tiny_compressed, tiny_gptq
from tests.lora_cases import KINDS, generate_with, save_adapter
from tests.runtime.helpers import NGRAM, drain, generate, random_prompts, tokens_of
from tests.tiny_models import reference_greedy, reference_model


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    """With 4, there are fewer key-value heads than ranks."""
    with closing(spawn(request.param)) as leader:
        yield leader


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    @functools.cache
    def make(family="llama", fp8=False, fp8_cache=False, **overrides):
        folder = tmp_path_factory.mktemp(family)
        source = tiny_checkpoint(folder / "model", family, fp8=fp8, **overrides)
        if fp8 and not fp8_cache:
            (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
        recipe = recipe_for(source, {"max_beam_width": 3}, backend="torch")
        return build_engine(recipe, source, folder / "engine")

    return make


def started(engine, ranks=None, **values):
    values["build.tensor_parallel_size"] = ranks.size if ranks else 1
    return closing(engine.start(load_recipe(engine.recipe, values=values), ranks))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_tokens_of_transformers(family, ranks, engines):
    """They have biases, tied heads and norms after the sums. No size divides this vocabulary."""
    engine = engines(family, vocab_size=275)
    model, prompts = reference_model(engine.checkpoint.folder), [*PROMPTS, [274, 0, 143, 144, 273]]
    with started(engine, ranks) as executor:
        found = tokens_of(generate(executor, prompts, max_tokens=8))
    assert found == [reference_greedy(model, prompt, 8) for prompt in prompts]


@pytest.mark.parametrize(("fp8", "fp8_cache"), [(False, False), (True, False), (True, True)])
def test_greedy_tokens_are_those_of_one_rank(fp8, fp8_cache, ranks, engines):
    engine, found = engines("llama", fp8, fp8_cache), []
    for team in (None, ranks):
        with started(engine, team) as executor:
            assert executor.cache_dtype.itemsize == (1 if fp8_cache else 4)
            found.append(tokens_of(generate(executor, PROMPTS, max_tokens=16)))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "runtime",
    [
        NGRAM,
        {
            "max_num_tokens": 24,
            "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
            "kv_cache_config": {"max_tokens": 192, "host_cache_size": 2**20},
        },
    ],
    ids=["drafts", "a small cache"],
)
def test_every_kind_of_request_gives_what_one_rank_does(runtime, ranks, engines):
    kinds = [
        {},
        {"temperature": 0.9, "top_k": 40, "seed": 1, "n": 2},
        {"repetition_penalty": 1.5, "min_tokens": 3},
        {"prompt_logprobs": True, "logprobs": True},
        {"guided_decoding": {"regex": "(ab)+[c-z]+"}, "temperature": 1, "seed": 2},
        *([] if "speculative_config" in runtime else [{"beam_width": 3}]),
    ]
    prompts, found = [prompt * 3 for prompt in random_prompts([9, 12, 3, 6, 5, 7])], []
    for team in (None, ranks):
        with started(engines(), team, runtime=runtime) as executor:
            requests = []
            for turn in (prompts, prompts[::-1], prompts):
                for prompt, kind in zip(turn, kinds, strict=False):
                    requests.append(executor.submit(prompt, SamplingParams(max_tokens=8, **kind)))
                drain(executor)
        found.append(requests)
    for alone, split in zip(*found, strict=True):
        assert [one.token_ids for one in split.outputs] == [one.token_ids for one in alone.outputs]
        assert (split.prompt_logprobs or []) == pytest.approx(alone.prompt_logprobs or [], abs=1e-4)


BASES = {
    "awq": tiny_awq,  # Its groups of 32 are cut by the ranks' 48 or 24 inputs of `down`.
    "gptq in activation order": tiny_gptq,
    "fp8": functools.partial(tiny_checkpoint, fp8=True),
    "fp8 by channel": functools.partial(tiny_compressed, inputs="tensor"),
}


@pytest.mark.parametrize("base", BASES)
def test_adapters_that_take_turns_on_a_quantized_base_give_one_ranks_tokens(base, ranks, tmp_path):
    source, found = BASES[base](tmp_path / "model"), []
    engine = build_engine(recipe_for(source, backend="torch"), source, tmp_path / "engine")
    first, second = (
        save_adapter(engine.checkpoint.folder, tmp_path / kind, seed, **KINDS[kind])
        for seed, kind in enumerate(("all", "patterns"))
    )
    for team in (None, ranks):
        with started(engine, team, runtime={"max_loras": 1}) as executor:
            requests = generate_with(executor, PROMPTS[:1] * 4, [first, None, second, first], max_tokens=8)
        found.append(tokens_of(requests))
    assert found[0] == found[1]
    assert len(set(map(tuple, found[0]))) == 3


def test_the_memory_plan_and_the_report_count_ranks(ranks, engines, caplog):
    caplog.set_level(logging.INFO, "llmctl")
    plans, reports = [], []
    for team in (None, ranks):
        with started(engines(), team) as executor:
            plans.append(executor.memory_plan)
            reports.append(run_benchmark(executor, BenchConfig(isl=8, osl=4, num_requests=2)))
    assert f"Memory plan of each of {ranks.size} ranks" in caplog.text
    assert plans[1].cache_bytes == plans[0].cache_bytes / 2  # One of the two key-value heads.
    assert 1 <= plans[1].weight_bytes / (plans[0].weight_bytes / ranks.size) < 1.3
    assert [report["tensor_parallel_size"] for report in reports] == [1, ranks.size]
    for key in ("work", "rates"):  # The same model, on the same CPU.
        assert reports[0]["ceiling"][key] == reports[1]["ceiling"][key]


def test_ranks_listen_on_the_loopback_interface_only(ranks):
    processes = [psutil.Process(), *psutil.Process().children()]
    listening = [
        each for process in processes for each in process.net_connections() if each.status == "LISTEN"
    ]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_second_engine_at_once_is_refused(ranks, engines):
    with started(engines(), ranks) as executor:
        with pytest.raises(InputError, match="running another engine"):
            started(engines(), ranks)
        with pytest.raises(InputError, match="shut down the LLM that has it"):
            engines().start(load_recipe(engines().recipe, values={"build.tensor_parallel_size": 2}))
        assert len(tokens_of(generate(executor, PROMPTS, max_tokens=2))[0]) == 2
