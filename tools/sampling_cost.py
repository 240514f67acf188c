"""What penalties, biases and top log-probabilities cost a batch of 256 on a GPU, at the 8B shape.

python -m tools.sampling_cost
"""

import time
from typing import Any

import numpy as np

from llmctl import LLM, SamplingParams

BATCH, LENGTH, REPEATS = 256, 128, 3
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "repetition_penalty": {"repetition_penalty": 1.1},
    "three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
    "logit_bias and bans": {"logit_bias": {7: 1.0, 8: -1.0}, "bad_token_ids": [[9, 10], [11]]},
    "top_logprobs=5": {"top_logprobs": 5},
}


def tokens_per_second(llm: LLM, options: dict[str, Any], seed: int) -> float:
    prompts = np.random.default_rng(seed).integers(1000, 30000, (BATCH, LENGTH)).tolist()
    params = SamplingParams(max_tokens=LENGTH, ignore_eos=True, detokenize=False, **options)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)


if __name__ == "__main__":
    limits = {"max_batch_size": BATCH, "max_seq_len": 4 * LENGTH}
    no_reuse = {"enable_block_reuse": False}
    with LLM(
        recipe="llama-3.1-8b-fp8-random.yaml", backend="torch", kv_cache_config=no_reuse, **limits
    ) as llm:
        rounds = [[tokens_per_second(llm, each, seed) for each in CASES.values()] for seed in range(REPEATS)]
    medians = np.median(rounds, axis=0)
    for name, rate in zip(CASES, medians, strict=True):
        print(f"{name:20} {rate:8,.0f} tokens/s, {rate / medians[0] - 1:+.1%}")
