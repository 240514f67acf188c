"""SmolLM2-135M through the whole chain on the GPU, against the same checkpoint on the CPU.

LLMCTL_TEST_CALIBRATION and LLMCTL_TEST_TEXTS may name data files. Without them the model calibrates on its
own samples, and is scored on Python's documentation.
"""

import math
import os
from itertools import islice
from pydoc_data.topics import topics
from statistics import fmean

import pytest
import torch

from llmctl.api import pipeline
from llmctl.bench.accuracy import perplexity
from llmctl.recipes import load_recipe
from llmctl.runtime.data.corpus import read_texts
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.weights.fp8 import FP8
from tests.runtime.helpers import generate

pytestmark = [pytest.mark.gpu, pytest.mark.real_model]


@pytest.fixture(scope="module")
def chain(smollm, tmp_path_factory):
    """The engine, the same checkpoint running on the CPU, the texts, and their perplexity there."""
    source = os.environ.get("LLMCTL_TEST_TEXTS")
    texts = list(islice(read_texts(source) if source else sorted(topics.values()), 16))
    values = {
        "model": str(smollm),
        "backend": "tensorrt",
        "quantization.calibration.dataset": os.environ.get("LLMCTL_TEST_CALIBRATION", "self"),
        "quantization.calibration.samples": 64,
        "build.max_batch_size": 16,
        "build.max_num_tokens": 512,
    }
    recipe = load_recipe("fp8.yaml", values=values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        engine = pipeline.engine_for(recipe)
    cpu = start_executor(engine.checkpoint, recipe, device=torch.device("cpu"))
    return engine, cpu, texts, perplexity(cpu, texts)["perplexity"]


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_it_says_paris_and_matches_the_cpus_perplexity(backend, chain):
    engine, cpu, texts, expected = chain
    executor = engine.start(engine.recipe.model_copy(update={"backend": backend}))
    assert (executor.backend_name, executor.cache_dtype) == (backend, FP8)
    assert engine.manifest.calibration["device"] == "cuda"
    encode = executor.tokenizer.encode
    (answer,) = generate(executor, [encode("The capital of France is")], max_tokens=6)
    got = perplexity(executor, texts)["perplexity"]
    print(f"{backend}: {answer.outputs[0].text!r}; perplexity {got:.3f}, on the CPU {expected:.3f}")
    assert answer.outputs[0].text.startswith(" Paris")
    assert got == pytest.approx(expected, rel=0.02)

    # Perplexity runs only prompts. Sampled continuations check the decode kernel and its graphs.
    prompts = [encode(text)[:50] for text in texts]
    runs = generate(executor, prompts, max_tokens=100, temperature=0.8, seed=0, logprobs=True)
    executor.close()
    wholes = [run.prompt_token_ids + run.outputs[0].token_ids for run in runs]
    rescored = generate(cpu, wholes, max_tokens=1, prompt_logprobs=True)
    decoded = math.exp(-fmean(score for run in runs for score in run.outputs[0].logprobs))
    on_cpu = math.exp(-fmean(score for run in rescored for score in run.prompt_logprobs[-100:]))
    print(f"{backend}: perplexity of its own samples {decoded:.3f}, on the CPU {on_cpu:.3f}")
    # A model finds its own samples likelier by their divergence from the other's: FP8's rounding noise.
    assert decoded == pytest.approx(on_cpu, rel=0.08)
