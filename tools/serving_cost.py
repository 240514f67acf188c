"""What HTTP costs: the same requests in process and through `serve`, at the 8B shape with a tokenizer.

python -m tools.serving_cost           # on a GPU, with random weights
python -m tools.serving_cost --sleep   # anywhere: a runner that only waits as long as an H100 computes

The engine is loaded once. Its process first times the requests by itself, and then serves them. The HTTP
server and the client are two more processes. Nothing is downloaded.
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from llmctl import load_recipe
from llmctl.bench.metrics import measure
from llmctl.bench.timed_run import Run, run_workload
from llmctl.bench.url_client import UrlClient
from llmctl.bench.workload import Target, Workload, make_workload
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.serve import executor_process
from llmctl.serve.options import HttpOptions, Served

RECIPE, VOCAB = "llama-3.1-8b-fp8-random.yaml", 128_256
LIMITS = Limits(max_batch_size=128, max_num_tokens=8192, max_seq_len=2048, tokens_per_block=64)
WORKLOADS = {
    "warm-up": BenchConfig(isl=1000, osl=4, num_requests=24, temperature=1),
    "128 clients": BenchConfig(isl=1000, osl=200, concurrency=128, num_requests=256, temperature=1),
    "1 client": BenchConfig(isl=1000, osl=2, concurrency=1, num_requests=40, temperature=1),
}
PROGRAM = [sys.executable, "-m", "tools.serving_cost"]


class SleepingRunner:
    """A step takes 3.3 ms, 37 us more for each sequence, and 11.5 us more for each prompt token."""

    backend = SimpleNamespace(name="sleep", takes_adapters=False)

    def __init__(self, setup: Any) -> None:
        self.setup, self._busy_until, self._rows = setup, 0.0, 0

    def forward(self, step: Any) -> None:
        self._rows = len(step.slots)
        seconds = 3.3e-3 + 37e-6 * self._rows + 11.5e-6 * (len(step.token_ids) - self._rows)
        self._busy_until = max(self._busy_until, time.perf_counter()) + seconds

    def sample(self, plan: Any) -> Any:
        import torch

        from llmctl.runtime.executor.results import Sampled

        draws, end = torch.zeros(self._rows, 2, dtype=torch.int32), self._busy_until
        draws[:, 0].random_(256, 100_000)

        def wait() -> float:
            time.sleep(max(0.0, end - time.perf_counter()))
            return end

        return Sampled(draws, [], [], wait)

    def close(self) -> None:
        pass


def recipe_in(folder: Path) -> Recipe:
    limits = {f"build.{key}": getattr(LIMITS, key) for key in ("max_batch_size", "max_seq_len")}
    return load_recipe(RECIPE, values={"model": str(folder), **limits})


def time_all(run: Callable[[Workload], Run], processes: dict[str, psutil.Process]) -> dict[str, Any]:
    results = {}
    for name, config in WORKLOADS.items():
        workload = make_workload(config, Target(VOCAB, LIMITS, None, on_gpu=True))
        before = {role: sum(each.cpu_times()[:2]) for role, each in processes.items()}
        found = results[name] = measure(run(workload), config.goodput)
        found["cpu_us"] = {
            role: round(1e6 * (sum(each.cpu_times()[:2]) - before[role]) / found["output_tokens"], 1)
            for role, each in processes.items()
        }
    return results


def be_executor(folder: Path, sleep: bool, descriptor: int) -> None:
    import torch

    from llmctl.api import pipeline
    from llmctl.runtime.checkpoint.folder import Checkpoint
    from llmctl.runtime.executor.inproc_client import InprocClient
    from llmctl.runtime.executor.start import plan_memory
    from llmctl.runtime.models.setup import Setup
    from llmctl.runtime.parallel.link import Link
    from llmctl.runtime.scheduler.memory_plan import Headroom
    from llmctl.serve.executor_main import carry_out_orders

    recipe, connection = recipe_in(folder), socket.socket(fileno=descriptor)
    if sleep:
        setup = Setup(Checkpoint.open(folder), torch.device("cpu"), torch.bfloat16, LIMITS, recipe.runtime)
        runner: Any = SleepingRunner(setup)
        alone = InprocClient(runner, plan_memory(setup, 0, Headroom(2**40, 0, 2**40)))
    else:
        alone = pipeline.engine_for(recipe).start(recipe)
    results = time_all(lambda workload: run_workload(alone, workload), {"executor": psutil.Process()})
    (folder / "in-process.json").write_text(json.dumps(results))
    alone.setup.options.scheduler_config = Served.of(
        recipe, None, None, (), 0
    ).recipe.runtime.scheduler_config
    (link := Link(connection)).receive()
    carry_out_orders(connection, link, InprocClient(alone.executor.runner, alone.memory_plan), {})


def be_server(folder: Path, flags: list[str]) -> None:
    from llmctl.serve.server import serve_engine

    executor_process.COMMAND = [*PROGRAM, *flags, "--folder", str(folder), "--executor"]
    served = Served.of(recipe_in(folder), None, "8b", (), max_queue=4096)
    serve_engine(served, HttpOptions("127.0.0.1", 0, None, 0), lambda url: print(url, flush=True))


def compare(folder: Path, flags: list[str]) -> None:
    from llmctl.runtime.text.tokenizer import load_tokenizer
    from tools.guided_cost import stand_in_tokenizer

    shutil.copy(Path(load_recipe(RECIPE).model) / "config.json", folder)
    (folder / "tokenizer.json").write_text(stand_in_tokenizer().to_json())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with subprocess.Popen([*PROGRAM, *flags, "--folder", folder], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout
            load_tokenizer(folder)  # While the others import torch, so that they find it in the cache.
            client, server = UrlClient.at(child.stdout.readline().strip(), None), psutil.Process(child.pid)
            processes = {"executor": server.children()[0], "HTTP": server, "client": psutil.Process()}
            served = time_all(lambda workload: client.run("8b", workload), processes)
        finally:
            child.terminate()
    alone = json.loads((folder / "in-process.json").read_text())
    for name, results in {"in process": alone, "HTTP": served}.items():
        many, one = results["128 clients"], results["1 client"]["ttft_ms"]
        cpu_ms = {role: round(2 * micros / 1e3, 2) for role, micros in results["1 client"]["cpu_us"].items()}
        print(
            f"{name:10} 128 clients: {many['output_tokens_per_s']:,.0f} tokens/s, "
            f"p99 ITL {many['itl_ms']['p99']:.1f} ms, CPU us a token {many['cpu_us']}\n"
            f"{name:10} 1 client: first token p50 {one['p50']:.2f} ms, p90 {one['p90']:.2f}, "
            f"CPU ms a request {cpu_ms}"
        )
    share = served["128 clients"]["output_tokens_per_s"] / alone["128 clients"]["output_tokens_per_s"]
    added = served["1 client"]["ttft_ms"]["p50"] - alone["1 client"]["ttft_ms"]["p50"]
    print(f"HTTP keeps {share:.1%} of the throughput, and adds {added:.2f} ms to the first token")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sleep", action="store_true")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--executor", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    flags = ["--sleep"] * given.sleep
    if given.executor:
        be_executor(given.folder, given.sleep, given.executor)
    elif given.folder:
        be_server(given.folder, flags)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), flags)


if __name__ == "__main__":
    main()
