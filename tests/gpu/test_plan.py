"""`plan` against what a start takes of a real GPU, which nothing else may use meanwhile."""

from contextlib import closing

import pytest
import torch

import llmctl
from llmctl.api import pipeline

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


@pytest.mark.parametrize(
    "name",
    ["llama-3.1-8b-fp8-random.yaml", "llama-3.1-8b-int4-random.yaml", "gpt-oss-20b-random.yaml"],
)
def test_weights_and_cache_are_within_5_percent_of_a_start_s(name):
    keys = ["runtime.cuda_graph_max_batch_size=8"]
    planned, recipe = llmctl.plan(recipe=name, overrides=keys), llmctl.load_recipe(name, overrides=keys)
    if not planned["fits"]:
        pytest.skip(planned["problem"])
    before = torch.cuda.memory_allocated()
    with closing(pipeline.engine_for(recipe).start(recipe)) as executor:
        started, allocated = executor.memory_plan, torch.cuda.memory_allocated() - before
    print(
        f"{name}: planned {planned['weights_bytes']:,} + {planned['cache_bytes']:,}; started with {started}"
    )
    assert planned["weights_bytes"] == pytest.approx(started.weight_bytes, rel=0.05)
    assert planned["cache_bytes"] == pytest.approx(started.cache_bytes, rel=0.05)
    assert planned["weights_bytes"] + planned["cache_bytes"] == pytest.approx(allocated, rel=0.05)
