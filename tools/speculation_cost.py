"""What speculation costs at the 8B shape, and what it gains on real summaries.

python -m tools.speculation_cost
python -m tools.speculation_cost MODEL ARTICLES [DRAFT_MODEL]
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from llmctl import SamplingParams, load_recipe
from llmctl.api import pipeline
from llmctl.bench.benchmark import run_benchmark
from llmctl.recipes.bench_options import BenchConfig
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.data.corpus import read_texts
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.executor.start import start_executor
from tests.runtime.helpers import drain

ADAPTIVE = {"decoding_type": "NGram"}
FIXED = {**ADAPTIVE, "adapt_draft_len": False, "max_draft_len": 4}
ARTICLES, PROMPT_TOKENS, SUMMARY_TOKENS = 16, 700, 128


def executors(name: str, keys: dict[str, Any], kinds: dict[str, Any]) -> Iterator[tuple[str, InprocClient]]:
    """One for each kind of speculation, all with the same loaded weights."""
    keys = {"backend": "torch", "runtime.kv_cache_config.enable_block_reuse": False, **keys}
    checkpoint, loaded = pipeline.engine_for(load_recipe(name, values=keys)).checkpoint, []

    def backend(setup: Any) -> TorchBackend:
        loaded[:] = loaded or [TorchBackend(setup)]
        return loaded[0]

    for label, drafts in kinds.items():
        recipe = load_recipe(name, values={**keys, "runtime.speculative_config": drafts})
        with closing(start_executor(checkpoint, recipe, backend)) as executor:
            yield label, executor


def costs(recipe: str = "llama-3.1-8b-fp8-random.yaml", outputs: int = 400) -> None:
    """At temperature 1 a random model accepts no draft."""
    kinds = {"none": None, "4 drafts": FIXED, "adaptive": ADAPTIVE}
    for label, executor in executors(
        recipe, {"runtime.max_batch_size": 8, "runtime.max_seq_len": 1024}, kinds
    ):
        for batch in (1, 8):
            workload = BenchConfig(isl=128, osl=outputs, num_requests=batch, temperature=1.0)
            report = run_benchmark(executor, workload)
            rate, tokens = report["output_tokens_per_s"], report["accepted_tokens_per_step"]
            step = report["tpot_ms"]["mean"] * tokens
            print(f"{label:9} batch {batch}: {rate:7,.0f} tokens/s, {step:.2f} ms a step", flush=True)
        if label != "adaptive":
            print(f"{label:9} {idle_share(executor)}", flush=True)


def idle_share(executor: InprocClient) -> str:
    """The profiler adds to the gap after each kernel, so their time is also set against a plain run."""
    workload = BenchConfig(isl=128, osl=64, num_requests=1, temperature=1.0)
    report = run_benchmark(executor, workload)
    step = report["tpot_ms"]["mean"] * report["accepted_tokens_per_step"]
    with tempfile.TemporaryDirectory() as folder:
        profile = run_benchmark(executor, workload, trace=Path(folder, "trace.json.gz"))["profile"]["decode"]
    busy, between = profile["step_ms"] * (1 - profile["idle"]), profile["idle_between_steps"]
    return (
        f"kernels take {busy:.3f} ms of a step's {step:.3f}: {1 - busy / step:.1%} idle. Under the profiler: "
        f"{profile['idle']:.1%} of {profile['step_ms']:.3f}, {between:.1%} between steps"
    )


def gains(model: str, articles: str, draft_model: str | None = None) -> None:
    kinds = {
        "none": None,
        "NGram": ADAPTIVE,
        "NGram, always 4": FIXED,
        "Lookahead": {"decoding_type": "Lookahead"},
    }
    if draft_model:
        drafts = {"decoding_type": "DraftTarget", "speculative_model_dir": draft_model}
        kinds = {"none": None, "DraftTarget": drafts, "DraftTarget, always 4": {**FIXED, **drafts}}
    keys = {"model": model, "runtime.max_batch_size": 1, "runtime.max_seq_len": 1024}
    for label, executor in executors("bf16.yaml", keys, kinds):
        tokenizer, times, seconds = executor.tokenizer, [], 0.0
        assert tokenizer
        executor.submit([0] * PROMPT_TOKENS, SamplingParams(max_tokens=2))  # A first step is slow.
        drain(executor)
        for text in islice(read_texts(articles), ARTICLES):
            text = tokenizer.decode(tokenizer.encode(text, limit=PROMPT_TOKENS - 50))
            prompt = tokenizer.chat([{"role": "user", "content": f"Summarize this article.\n\n{text}"}])
            started = time.perf_counter()
            request = executor.submit(prompt, SamplingParams(max_tokens=SUMMARY_TOKENS, detokenize=False))
            drain(executor)
            seconds += time.perf_counter() - started
            times += request.outputs[0].token_times
        steps = len(np.unique(times))
        print(
            f"{label:22} {len(times) / seconds:7,.0f} tokens/s, {len(times) / steps:.2f} a step", flush=True
        )


if __name__ == "__main__":
    gains(*sys.argv[1:]) if sys.argv[1:] else costs()
