"""What HTTP costs: the same requests in process and through `serve`, at the 8B shape with a tokenizer.

python -m tools.serving_cost           # on a GPU, with random weights
python -m tools.serving_cost --sleep   # anywhere: a runner that only waits as long as an H100 computes

The engine is loaded once. Its process first times the requests by itself, and then serves them. The HTTP
server and the client are two more processes. Nothing is downloaded.
"""

import argparse
import itertools
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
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
from llmctl.runtime.text.tokenizer import load_tokenizer
from llmctl.serve import executor_process
from llmctl.serve.options import HttpOptions, Served
from tools.guided_cost import RECIPE, VOCAB, stand_in_tokenizer

LIMITS = Limits(max_batch_size=128, max_num_tokens=8192, max_seq_len=2048, tokens_per_block=64)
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


def recipe_of(args: argparse.Namespace) -> Recipe:
    limits = {f"build.{key}": getattr(LIMITS, key) for key in ("max_batch_size", "max_seq_len")}
    return load_recipe(args.recipe, values={"model": str(args.folder), **limits})


def time_all(
    way: str, run: Callable[[Workload], Run], processes: dict[str, psutil.Process], clients: int
) -> tuple[float, float]:
    """Tokens a second with all the clients, and the median time to a lone client's first token."""
    seeds = itertools.count()

    def timed(osl: int, concurrency: int, count: int) -> tuple[dict[str, Any], dict[str, float]]:
        config = BenchConfig(
            isl=1000, osl=osl, concurrency=concurrency, num_requests=count, temperature=1, seed=next(seeds)
        )
        workload = make_workload(config, Target(VOCAB, LIMITS, None, on_gpu=True))
        before = {role: sum(each.cpu_times()[:2]) for role, each in processes.items()}
        found = measure(run(workload), config.goodput)
        return found, {role: sum(each.cpu_times()[:2]) - before[role] for role, each in processes.items()}

    def shares(seconds: dict[str, float], scale: float) -> str:
        return ", ".join(f"{role} {each * scale:.1f}" for role, each in seconds.items())

    timed(8, clients, clients)
    many, cpu = timed(200, clients, 2 * clients)
    print(
        f"{way:10} {clients} clients: {many['output_tokens_per_s']:,.0f} tokens/s, "
        f"{many['output_tokens']:,} tokens, {many['cache_hit_rate']:.0%} of the prompts cached, "
        f"ITL p50 {many['itl_ms']['p50']:.1f} ms, p99 {many['itl_ms']['p99']:.1f}; "
        f"CPU us a token: {shares(cpu, 1e6 / many['output_tokens'])}",
        flush=True,
    )
    timed(2, 1, 5)
    one, cpu = timed(2, 1, 40)
    print(
        f"{way:10} 1 client: first token p50 {one['ttft_ms']['p50']:.2f} ms, "
        f"p90 {one['ttft_ms']['p90']:.2f}; CPU ms a request: {shares(cpu, 1e3 / one['num_requests'])}",
        flush=True,
    )
    return many["output_tokens_per_s"], one["ttft_ms"]["p50"]


def be_executor(args: argparse.Namespace) -> None:
    import torch

    from llmctl.api import pipeline
    from llmctl.runtime.checkpoint.folder import Checkpoint
    from llmctl.runtime.executor.inproc_client import InprocClient
    from llmctl.runtime.executor.start import plan_memory
    from llmctl.runtime.models.setup import Setup
    from llmctl.runtime.parallel.link import Link
    from llmctl.runtime.scheduler.headroom import Headroom
    from llmctl.serve.executor_main import carry_out_orders

    recipe, connection, started = recipe_of(args), socket.socket(fileno=args.executor), time.perf_counter()
    if args.sleep:
        checkpoint = Checkpoint.open(args.folder)
        setup = Setup(checkpoint, torch.device("cpu"), torch.bfloat16, LIMITS, recipe.runtime)
        runner: Any = SleepingRunner(setup)
        alone = InprocClient(runner, plan_memory(setup, 0, Headroom(2**40, 0, 2**40)))
    else:
        alone = pipeline.engine_for(recipe).start(recipe, tokenizer=None)
    print(f"Started on {alone.device_name} in {time.perf_counter() - started:.0f} s", flush=True)
    results = time_all(
        "in process", partial(run_workload, alone), {"executor": psutil.Process()}, args.clients
    )
    (args.folder / "in-process.json").write_text(json.dumps(results))
    served = Served.of(recipe, None, None, (), 0)
    alone.setup.options.scheduler_config = served.recipe.runtime.scheduler_config
    (link := Link(connection)).receive()
    carry_out_orders(connection, link, InprocClient(alone.executor.runner, alone.memory_plan), {})


def be_server(args: argparse.Namespace) -> None:
    from llmctl.serve.server import serve_engine

    executor_process.COMMAND = [*PROGRAM, *sys.argv[1:], "--executor"]
    served = Served.of(recipe_of(args), None, "8b", (), max_queue=4096)
    serve_engine(served, HttpOptions("127.0.0.1", 0, None, 0), lambda url: print(url, flush=True))


def compare(args: argparse.Namespace, folder: Path) -> None:
    shutil.copy(Path(load_recipe(args.recipe).model) / "config.json", folder)
    (folder / "tokenizer.json").write_text(stand_in_tokenizer().to_json())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    command = [*PROGRAM, *sys.argv[1:], "--folder", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout
            load_tokenizer(folder)  # While the engine starts, so that the server finds it in the cache.
            if not (url := child.stdout.readline().strip()):
                sys.exit("The server did not start.")
            server = psutil.Process(child.pid)
            processes = {"executor": server.children()[0], "HTTP": server, "client": psutil.Process()}
            rate, first = time_all(
                "HTTP", partial(UrlClient.at(url, None).run, "8b"), processes, args.clients
            )
            own_rate, own_first = json.loads((folder / "in-process.json").read_text())
            print(
                f"HTTP keeps {rate / own_rate:.1%} of the throughput, "
                f"and adds {first - own_first:.2f} ms to the first token",
                flush=True,
            )
        finally:
            others = psutil.Process().children(recursive=True)
            child.terminate()
            psutil.wait_procs(others, timeout=10)  # The executor holds the GPU's memory until it has ended.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sleep", action="store_true")
    parser.add_argument("--recipe", default=RECIPE, help=f"with random weights, and {VOCAB:,} tokens")
    parser.add_argument("--clients", type=int, default=LIMITS.max_batch_size)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--executor", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.executor:
        be_executor(args)
    elif args.folder:
        be_server(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, Path(folder))


if __name__ == "__main__":
    main()
