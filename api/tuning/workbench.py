"""The measurements of a search. It keeps an engine and its weights loaded for as long as they are of use."""

import gc
import time
from collections.abc import Sequence
from typing import Any

import torch

from llmctl.api import pipeline
from llmctl.api.tuning.goal import METRICS
from llmctl.api.tuning.texts import Texts
from llmctl.bench.benchmark import run_benchmark
from llmctl.bench.ceiling import Rates
from llmctl.bench.evaluation import start_reference
from llmctl.bench.layer_costs import borrowing_layers, layer_costs
from llmctl.bench.rates import rates_of
from llmctl.bench.report import Report, flatten
from llmctl.bench.workload import Workload
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.runtime_options import CUDA_GRAPH_CONFIG, RuntimeConfig
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.base import Backend
from llmctl.runtime.backends.device import default_device
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.engine import Engine
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.executor.start import start_runner
from llmctl.runtime.text.tokenizer import Tokenizer

SCORING_TOKENS = 512


class Workbench:
    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._weights: tuple[str, Checkpoint, Backend, Tokenizer | None] | None = None
        """The `torch` back end of one rank, which any limits and options can run on."""
        self._running: tuple[str, InprocClient] | None = None
        self._reference: InprocClient | None = None

    def rates(self, dtype: str) -> Rates:
        return rates_of(default_device(), getattr(torch, dtype))

    def build(self, recipe: Recipe) -> None:
        self._engine(recipe)

    def speed(self, recipe: Recipe, workload: Workload) -> tuple[Report, dict[str, Any]]:
        """What it ran on, and its metrics. `start_s` is 0 if the engine was running already."""
        self._drop_reference()
        before, started = self._running and self._running[0], time.monotonic()
        executor = self._executor(recipe)
        seconds = 0.0 if before == _run_key(recipe) else time.monotonic() - started
        report, plan = run_benchmark(executor, workload), executor.memory_plan
        values = {name: value for name, value in flatten(report).items() if name in METRICS}
        memory = {
            "weights": plan.weight_bytes,
            "activations": plan.activation_bytes,
            "cache": plan.cache_bytes,
        }
        subject = {key: report[key] for key in ("device", "versions")}
        return subject, {
            **values,
            **{f"memory.{key}_bytes": size for key, size in memory.items()},
            "start_s": seconds,
        }

    def accuracy(self, recipe: Recipe, texts: Texts, unquantized_layers: Sequence[int]) -> dict[str, Any]:
        """`eval`'s scores. The layers named are taken from the unquantized model."""
        executor, reference = self._scorers(recipe, texts, swapping=bool(unquantized_layers))
        with borrowing_layers(executor, reference, unquantized_layers):
            scores = texts.run(executor, reference)
        return {name: value for name, value in scores.items() if name != "workload"}

    def layer_costs(self, recipe: Recipe, texts: Texts) -> list[float]:
        executor, reference = self._scorers(recipe, texts, swapping=True)
        assert reference
        return layer_costs(executor, reference, texts.texts)

    def close(self) -> None:
        """Let go of the device's memory. A later measurement loads what it needs."""
        self._weights = None
        self._stop()
        self._drop_reference()
        _release_memory()

    def _scorers(
        self, recipe: Recipe, texts: Texts, *, swapping: bool
    ) -> tuple[InprocClient, InprocClient | None]:
        """Two models have to fit, so the engine gets small limits, and no graphs to capture."""
        longest = recipe.runtime.max_seq_len or recipe.build.max_seq_len
        engine = self._engine(recipe := load_recipe(recipe, values={"backend": "torch"} if swapping else {}))
        small = {
            "max_batch_size": 1,
            "max_num_tokens": min(SCORING_TOKENS, recipe.build.max_num_tokens),
            "max_seq_len": min(texts.max_length + 1, longest or engine.checkpoint.config.max_positions),
            "use_cuda_graph": False,
            **{key: RuntimeConfig.model_fields[key].default for key in CUDA_GRAPH_CONFIG.values()},
            "enable_chunked_prefill": True,
            "speculative_config": None,
        }
        runtime = recipe.runtime.model_copy(update=small)
        if texts.name == "agreement" and self._reference is None:
            self._stop()  # Its KV cache has taken the memory that was left.
            self._reference = start_reference(texts.reference, engine, recipe, texts.max_length)
        return self._executor(recipe.model_copy(update={"runtime": runtime})), self._reference

    def _engine(self, recipe: Recipe) -> Engine:
        if (key := _engine_key(recipe)) not in self._engines:
            self.close()  # Calibrating needs the device's memory.
            self._engines[key] = pipeline.engine_for(recipe)
            _release_memory()
        return self._engines[key]

    def _executor(self, recipe: Recipe) -> InprocClient:
        if self._running and self._running[0] == _run_key(recipe):
            return self._running[1]
        engine, key = self._engine(recipe), _engine_key(recipe) + str(recipe.runtime.torch_compile)
        if self._weights and self._weights[0] != key:
            self._weights = None
        self._stop()
        if self._weights:
            _, checkpoint, backend, tokenizer = self._weights
            started = start_runner(
                checkpoint, engine.within_limits(recipe), lambda _: backend, default_device()
            )
            executor = InprocClient(*started, tokenizer)
        else:
            executor = engine.start(recipe)
            if executor.backend_name == "torch" and executor.setup.num_ranks == 1:
                self._weights = (
                    key,
                    executor.setup.checkpoint,
                    executor.executor.runner.backend,
                    executor.tokenizer,
                )
        self._running = _run_key(recipe), executor
        return executor

    def _stop(self) -> None:
        if self._running:
            self._running[1].close()
            self._running = None
            _release_memory()

    def _drop_reference(self) -> None:
        if self._reference:
            self._reference.close()
            self._reference = None
            _release_memory()


def _engine_key(recipe: Recipe) -> str:
    return recipe.model_dump_json(exclude={"runtime", "bench"})


def _run_key(recipe: Recipe) -> str:
    return recipe.model_dump_json(exclude={"bench"})


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
