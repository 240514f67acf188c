import random

from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.scheduler.params import SamplingParams

NGRAM = {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3, "adapt_draft_len": False}}
"""With a fixed length, so that a test drafts whatever its machine's speed."""


def start(folder, make_backend=None, device=None, **keys):
    recipe = Recipe.from_dict({"model": str(folder), **keys})
    return start_executor(Checkpoint.open(folder), recipe, make_backend, device)


def drain(executor):
    while executor.has_work:
        executor.step()


def generate(executor, prompts, **params):
    params = SamplingParams(**{"ignore_eos": True, **params})
    requests = [executor.submit(prompt, params) for prompt in prompts]
    drain(executor)
    return requests


def tokens_of(requests):
    return [request.outputs[0].token_ids for request in requests]


def random_prompts(lengths, vocab_size=256, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]
