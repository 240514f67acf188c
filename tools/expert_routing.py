"""How evenly steps use the experts. Touching fewer of them would flatter a benchmark.

python -m tools.expert_routing RECIPE BATCH [BATCH ...]
"""

import statistics
import sys
from contextlib import closing
from typing import Any
from unittest.mock import patch

import torch

from llmctl import load_recipe
from llmctl.api import pipeline
from llmctl.runtime.plugins.experts import Experts
from tests.runtime.helpers import generate, random_prompts

PROMPT_TOKENS, STEPS = 1000, 8


def report(executor: Any, batch: int) -> str:
    """The executor must have no CUDA graphs, since those never call a plugin from Python."""
    config, call = executor.setup.checkpoint.config, Experts.__call__
    of_decodes, of_a_prompt = list[int](), list[int]()

    def counting(plugin: Experts, x: torch.Tensor, state: Any, *rest: Any) -> torch.Tensor:
        if len(x) == len(state["token_ids"]) and (len(x) == batch or len(x) >= PROMPT_TOKENS):
            router, bias, _, _ = plugin.weights(*(state[name] for name in plugin.state))
            touched = len(plugin.route(x[-batch:], router, bias)[1].unique())
            (of_decodes if len(x) == batch else of_a_prompt).append(touched)
        return call(plugin, x, state, *rest)

    prompts = random_prompts([PROMPT_TOKENS] * batch, config.vocab_size)
    prefill_steps = batch * PROMPT_TOKENS // executor.setup.limits.max_num_tokens + 2
    with patch.object(Experts, "__call__", counting):
        generate(executor, prompts, max_tokens=prefill_steps + STEPS, temperature=1.0, detokenize=False)
    even = config.layers[-1].feed_forward.experts_touched(batch)
    return (
        f"{batch} tokens touch {statistics.mean(of_decodes):.1f} experts a layer as decodes, and "
        f"{statistics.mean(of_a_prompt):.1f} as neighbours in a prompt; even routing gives {even:.1f}"
    )


if __name__ == "__main__":
    recipe = load_recipe(sys.argv[1], values={"runtime.use_cuda_graph": False})
    with closing(pipeline.engine_for(recipe).start(recipe)) as running:
        for size in sys.argv[2:]:
            print(report(running, int(size)), flush=True)
