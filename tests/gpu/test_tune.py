"""What `tune` does differently on a GPU: restarting on loaded weights, and mixing two precisions' layers."""

import pytest
import torch

from llmctl import load_recipe
from llmctl.api.tuning.texts import Texts
from llmctl.api.tuning.workbench import Workbench
from llmctl.bench.workload import Workload
from tests.format_cases import TWIN, tiny_compressed

pytestmark = pytest.mark.gpu


@pytest.mark.heavy
def test_a_restart_gets_all_the_memory_of_the_one_before():
    """It needs the card to itself."""
    workbench, runs = Workbench(), []
    for tokens in (8192, 2048, 8192):
        keys = [f"runtime.max_num_tokens={tokens}", "runtime.cuda_graph_max_batch_size=8"]
        recipe = load_recipe("llama-3.1-8b-fp8-random.yaml", overrides=keys)
        runs.append(workbench.speed(recipe, Workload([[n] * 64 for n in range(8)], [8] * 8, recipe.bench))[1])
    workbench.close()
    print("starts took", [round(run["start_s"], 1) for run in runs], "s")
    assert runs[2]["memory.cache_bytes"] == pytest.approx(runs[0]["memory.cache_bytes"], rel=0.01)
    assert torch.cuda.memory_allocated() < 2**30


def test_an_engine_with_every_layer_of_the_reference_agrees_with_it(tmp_path):
    folder, workbench = tiny_compressed(tmp_path / "model"), Workbench()
    recipe = load_recipe(values={"model": folder, "backend": "torch"})
    texts = Texts("agreement", "", ["One story goes on for a while."], [], 64, str(folder / TWIN))
    own, borrowed = (workbench.accuracy(recipe, texts, layers)["kl_divergence"] for layers in ([], [0, 1]))
    costs = workbench.layer_costs(recipe, texts)
    workbench.close()
    assert (own > 1e-5, borrowed < 1e-6, min(costs) > 0) == (True, True, True)
