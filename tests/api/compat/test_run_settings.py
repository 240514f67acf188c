import logging

import psutil
import pytest

from llmctl import LLM, InputError, SamplingParams


def test_a_seed_makes_an_llms_samples_repeatable_but_not_alike(tiny_llama):
    def samples(seed):
        with LLM(tiny_llama, backend="torch", seed=seed) as llm:
            return [each.outputs[0].token_ids for each in llm.generate(["Hi"] * 2, SamplingParams(top_k=-1))]

    first = samples(0)
    assert first == samples(0) != samples(1)
    assert first[0] != first[1]


def test_the_memory_utilization_counts_weights_and_activations_too(tiny_llama, caplog):
    def start(mebibytes):
        share = mebibytes * 2**20 / psutil.virtual_memory().total
        return LLM(tiny_llama, backend="torch", max_num_tokens=256, gpu_memory_utilization=share)

    with caplog.at_level(logging.INFO, "llmctl"), start(8):
        (plan,) = [record.args[-1] for record in caplog.records if record.msg.startswith("Memory plan")]
    assert plan.bound == "gpu_memory_utilization"
    assert 7.9 < (plan.weight_bytes + plan.activation_bytes + plan.cache_bytes) / 2**20 <= 8
    with pytest.raises(InputError, match=r"raise runtime\.gpu_memory_utilization"):
        start(0.5)
