"""SmolLM2-135M through the whole chain on the GPU, against the same checkpoint on the CPU.

LLMCTL_TEST_CALIBRATION and LLMCTL_TEST_TEXTS may name data files. Without them the model calibrates on its
own samples, and is scored on Python's documentation.
"""

import math
import os
from itertools import islice
from pydoc_data.topics import topics

import pytest
import torch

from llmctl import pipeline
from llmctl.bench.accuracy import perplexity
from llmctl.recipes import load_recipe
from llmctl.runtime.corpus import read_texts
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.fp8 import FP8
from tests.runtime.helpers import generate

pytestmark = [pytest.mark.gpu, pytest.mark.real_model]


def test_both_back_ends_say_paris_and_match_the_cpus_perplexity(smollm):
    source = os.environ.get("LLMCTL_TEST_TEXTS")
    texts = list(islice(read_texts(source) if source else sorted(topics.values()), 32))
    values = {
        "model": str(smollm),
        "quantization.calibration.dataset": os.environ.get("LLMCTL_TEST_CALIBRATION", "self"),
        "quantization.calibration.samples": 64,
        "runtime.max_batch_size": 32,
    }
    recipe = load_recipe("fp8.yaml", values={**values, "backend": "tensorrt"})
    engine = pipeline.engine_for(recipe)
    cpu = start_executor(engine.checkpoint, recipe, device=torch.device("cpu"))
    expected = perplexity(cpu, texts)["perplexity"]
    for backend in ("torch", "tensorrt"):
        executor = engine.start(recipe.model_copy(update={"backend": backend}))
        assert (executor.backend_name, executor.cache_dtype) == (backend, FP8)
        encode = executor.tokenizer.encode
        (answer,) = generate(executor, [encode("The capital of France is")], max_tokens=6)
        got = perplexity(executor, texts)["perplexity"]

        # Perplexity runs only prompts. Sampled continuations check the CUDA graphs and the decode kernel.
        prompts = [encode(text)[:100] for text in texts[:30]]
        runs = generate(executor, prompts, max_tokens=100, temperature=0.8, seed=0, logprobs=True)
        wholes = [run.prompt_token_ids + run.outputs[0].token_ids for run in runs]
        rescored = generate(cpu, wholes, max_tokens=1, prompt_logprobs=True)
        decoded = math.exp(-sum(sum(run.outputs[0].logprobs) for run in runs) / 3000)
        decoded_on_cpu = math.exp(-sum(sum(run.prompt_logprobs[-100:]) for run in rescored) / 3000)
        executor.close()
        print(
            f"{backend}: {answer.outputs[0].text!r}; perplexity {got:.3f}, on the CPU {expected:.3f}; ",
            end="",
        )
        print(f"of its own samples {decoded:.3f}, on the CPU {decoded_on_cpu:.3f}")
        assert answer.outputs[0].text.startswith(" Paris")
        assert got == pytest.approx(expected, rel=0.02)
        # A model finds its own samples likelier by their divergence from the other's: FP8's rounding noise.
        assert decoded == pytest.approx(decoded_on_cpu, rel=0.08)
