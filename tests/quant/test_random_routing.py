"""Random weights must not flatter a benchmark of experts."""

import json
import re
from contextlib import closing

import pytest

from llmctl import load_recipe
from llmctl.api import pipeline
from llmctl.recipes.loader import SHIPPED
from tools import expert_routing


def test_a_prompts_tokens_spread_over_the_experts(tmp_path, monkeypatch):
    config = json.loads((SHIPPED / "qwen3-30b-a3b-fp8/config.json").read_text())
    small = {"num_hidden_layers": 4, "hidden_size": 256, "moe_intermediate_size": 16, "vocab_size": 2000}
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | small))
    monkeypatch.setattr(expert_routing, "PROMPT_TOKENS", 48)
    recipe = load_recipe(
        values={
            "model": str(tmp_path),
            "weights": "random",
            "build.max_seq_len": 64,
            "runtime.use_cuda_graph": False,
        }
    )
    with closing(pipeline.engine_for(recipe).start(recipe)) as executor:
        *found, even = map(float, re.findall(r"\d+\.\d", expert_routing.report(executor, 8)))
    assert found == pytest.approx([even, even], rel=0.1)
