"""Time the dense segments of the 8B shape in TensorRT, as shipped and with one thing changed at a time.

    python -m tools.segments [--only NAME ...] [--json FILE]

Each variant runs in a process of its own, so that a crash costs one row. A few whole segments with
different weights and scales are replayed as a CUDA graph, and their time is scaled to 32 layers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from llmctl.builder.compiler import Compiler, Range
from llmctl.builder.dense import TOKENS
from llmctl.builder.graph import Graph
from llmctl.builder.segments import SegmentOps
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.backends.tensorrt.library import load_library
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.host.machine import RTX, find_gpu
from llmctl.runtime.models.blocks.mlp import Mlp
from llmctl.runtime.models.decoder import Layer, Model
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.fp8 import FP8, quantize
from llmctl.runtime.weights.linear import Linear
from tools.segment_variants import DTYPE, SIZES, VARIANTS, Variant

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS, SEGMENTS = 32, 2


def random_model(folder: Path, shape: dict[str, int], segments: int = SEGMENTS) -> Model:
    """A model with this many whole segments. Layers differ in their scales, as calibrated ones do."""
    config = {"model_type": "llama", "vocab_size": 256, "num_hidden_layers": segments + 1, **shape}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / RANDOM_WEIGHTS).write_text('{"seed": 0}')
    (folder / QUANT_CONFIG).write_text('{"quantization": {"quant_algo": "FP8"}}')
    model = WeightReader(Checkpoint.open(folder), DTYPE, torch.device("cpu")).model()

    def vary(layer: Layer, by: float) -> Layer:
        def scaled(old: Linear) -> Linear:
            return replace(old, input_scale=old.input_scale * by, weight_scale=old.weight_scale / by)

        attention, mlp = layer.mixer, layer.feed_forward
        return replace(
            layer,
            mixer=replace(attention, qkv=scaled(attention.qkv), out=scaled(attention.out)),
            feed_forward=Mlp(scaled(replace(mlp.gate_up, gains=(1.0, by))), scaled(mlp.down)),
        )

    return replace(model, layers=[vary(layer, 1.1 + index / 7) for index, layer in enumerate(model.layers)])


def whole_segments(model: Model, ops: type[SegmentOps]) -> list[Graph]:
    graphs: list[Graph] = []
    model = replace(model, head=next(iter(model.layers)).mixer.out)  # So that variants meet only FP8 GEMMs.
    ops(DTYPE, graphs.append).record(model)
    return graphs[1:-1]


def compile_plans(graphs: Sequence[Graph], profile: Range, target: str, folder: Path) -> list[Path]:
    compiler = Compiler(RTX, [target])
    paths = [folder / f"{graph.name}-{profile.most}.plan" for graph in graphs]
    for graph, path in zip(graphs, paths, strict=True):
        compiler.compile(graph, [{TOKENS: profile}], path)
    return paths


class Trial:
    """The segments' inputs and outputs at one size. All segments read the same random inputs."""

    def __init__(self, model: Model, graphs: Sequence[Graph], rows: int, device: torch.device) -> None:
        self._layers, self._device = list(model.layers), device
        generator = torch.Generator(device).manual_seed(rows)
        x, self._residual = (
            torch.randn((rows, model.embedding.shape[1]), generator=generator, device=device).to(DTYPE)
            for _ in range(2)
        )
        self._x = [quantize(x, layer.mixer.out.input_scale) for layer in self._layers]
        self.calls = []
        for graph, quantized in zip(graphs, self._x, strict=False):
            (first, (dtype, _)), (second, _) = graph.inputs.items()
            outputs = {
                name: torch.zeros((rows, shape[1]), dtype=kind, device=device)
                for name, (kind, shape) in graph.outputs.items()
            }
            self.calls.append(({first: quantized if dtype == FP8 else x, second: self._residual}, outputs))

    def run(self, plans: Any, paths: Sequence[Path]) -> None:
        with plans.stream():
            for path, (inputs, outputs) in zip(paths, self.calls, strict=True):
                plans.run(path.name, inputs, outputs)

    def error(self) -> float:
        """The largest relative distance of an output from the plain operations'."""
        ops, errors = PlainOps(DTYPE), []

        def here(part: Any) -> Any:
            return replace(part, weight=part.weight.to(self._device))

        for (layer, following), x, (_, outputs) in zip(
            pairwise(self._layers), self._x, self.calls, strict=False
        ):
            mlp = layer.feed_forward
            x, residual = ops.linear(x[:64], here(layer.mixer.out)), self._residual[:64]
            x, residual = ops.add_norm(x, residual, here(layer.feed_forward_norm), mlp.gate_up.input_scale)
            x = ops.linear(ops.gated_linear(x, here(mlp.gate_up), mlp.down.input_scale), here(mlp.down))
            x, residual = ops.add_norm(
                x, residual, here(following.mixer_norm), following.mixer.qkv.input_scale
            )
            for got, want in zip(
                outputs.values(), (residual, ops.linear(x, here(following.mixer.qkv))), strict=True
            ):
                errors.append((got[:64].float() - want.float()).norm() / want.float().norm())
        return torch.stack(errors).max().item()


def replay_ms(graph: torch.cuda.CUDAGraph) -> float:
    times = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is launched.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


def measure(variant: Variant, folder: Path, lock: FileLock) -> Iterator[dict[str, Any]]:
    device, model = torch.device("cuda"), random_model(folder, SHAPE)
    graphs, captured = whole_segments(model, variant.ops), {}
    files = {
        profile: compile_plans(graphs, profile, variant.target or find_gpu().target, folder)
        for profile in variant.profiles
    }
    plans = Plans(load_library(RTX), list(chain(*files.values())), device)
    for rows in SIZES:
        paths = next(files[profile] for profile in files if profile.least <= rows <= profile.most)
        trial, graph = Trial(model, graphs, rows, device), torch.cuda.CUDAGraph()
        trial.run(plans, paths)
        with torch.cuda.graph(graph):
            trial.run(plans, paths)
        captured[rows] = graph, trial
        yield {"rows": rows, "error": trial.error()}
    with lock:
        for rows, (graph, _) in captured.items():
            yield {"rows": rows, "ms": replay_ms(graph) * LAYERS / SEGMENTS}


def run_variant(name: str, folder: Path, timeout: float) -> dict[str, Any]:
    """What the variant's process reported before it ended, however it ended."""
    out, log = folder / f"{name}.jsonl", folder / f"{name}.log"
    command = [sys.executable, "-m", "tools.segments", "--child", name, str(folder)]
    with out.open("w") as stdout, log.open("w") as stderr:
        try:
            status = subprocess.run(command, stdout=stdout, stderr=stderr, timeout=timeout).returncode
            failure = f"status {status}: {log.read_text().strip()[-300:]}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"not finished in {timeout:.0f} s"
    rows: dict[int, dict[str, Any]] = {}
    for row in (json.loads(line) for line in out.read_text().splitlines() if line.startswith("{")):
        rows.setdefault(row["rows"], {}).update(row)
    return {"variant": name, "rows": list(rows.values()), "failure": failure}


def print_table(results: Sequence[dict[str, Any]]) -> None:
    print(f"{find_gpu()}: ms for {LAYERS} segments at {SIZES} tokens; distance from the reference")
    for result in results:
        times = "".join(f"{row['ms']:8.2f}" for row in result["rows"] if "ms" in row)
        errors = "/".join(f"{row['error']:.1%}" for row in result["rows"])
        print(f"{result['variant']:29}{times:24}  {errors}  {result['failure'] or ''}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="NAME")
    parser.add_argument("--jobs", type=int, default=1, help="variants at once; they take turns to be timed")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each variant")
    parser.add_argument("--json", type=Path, help="also write the figures")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if find_gpu() is None:
        parser.error("this needs an NVIDIA GPU")
    if args.child:
        torch.set_num_threads(2)
        name, shared = args.child
        folder = Path(tempfile.mkdtemp(dir=shared))
        for row in measure(VARIANTS[name], folder, FileLock(Path(shared) / "timing.lock")):
            print(json.dumps(row), flush=True)
        return
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda name: run_variant(name, Path(shared), args.timeout), args.only))
    print_table(results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
