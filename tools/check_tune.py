"""Holds `tune` to what other commands measure. Exits 1 if a check fails. The defaults are for an H100.

python -m tools.check_tune limits   # real weights: a 5-minute search's limits hold in `bench` and `eval`
python -m tools.check_tune grid     # the 8B shape: a 3-minute search comes within 5% of the best of a grid

Any other flag, such as --set or --osl, goes to `tune`, and to the grid's `bench`. Every report, and the tuned
recipe, is kept in --folder.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

SPEED = "output_tokens_per_s"
GRID = ("runtime.max_num_tokens=1024,2048,8192", "concurrency=64,128,192,256,384")
OTHER_SEED = "1000"
"""`tune` searches with the recipe's seed, and checks with the next few."""

Check = tuple[bool, str]


def llmctl(report: Path, *arguments: str) -> dict[str, Any]:
    """The command's report, with `met` for its exit status and the `wall_s` of its process."""
    started = time.monotonic()
    report.unlink(missing_ok=True)
    status = subprocess.run(["llmctl", *arguments, "--report", str(report)]).returncode
    if status not in (0, 3):
        raise SystemExit(f"llmctl {arguments[0]} exited with status {status}")
    return {**json.loads(report.read_text()), "met": status == 0, "wall_s": time.monotonic() - started}


def tune(options: argparse.Namespace, flags: Sequence[str]) -> Check:
    """Its own budget leaves some time for its process to start, and to write its reports."""
    budget, folder = options.budget, options.folder
    files = "--output", str(folder / "tuned.yaml"), "--report", str(folder / "tune.html")
    report = llmctl(folder / "tune.json", "tune", *flags, "--budget", str(0.95 * budget), *files)
    if not report["met"]:
        raise SystemExit("no setting met the limits")
    winner, seconds = "{precision}; {label}".format(**report["best"]), report["wall_s"]
    return (
        seconds <= budget,
        f"{len(report['trials'])} trials in {seconds:.0f} s of {budget:g} chose {winner}",
    )


def rerun(options: argparse.Namespace, command: str, *flags: str) -> tuple[Check, dict[str, Any]]:
    """The tuned recipe, in a new process."""
    recipe = str(options.folder / "tuned.yaml")
    report = llmctl(options.folder / f"{command}.json", command, "--recipe", recipe, *flags)
    gates = ", ".join(f"{gate['gate']} at {gate['value']}" for gate in report["gates"])
    return (report["met"], f"a new `{command}`: {gates}"), report


def limits(options: argparse.Namespace, flags: Sequence[str]) -> Iterator[Check]:
    latency, accuracy = ("--require", options.latency), ("--require", options.accuracy)
    texts = "--eval-dataset", options.eval_dataset
    yield tune(options, ["--model", options.model, *latency, *accuracy, *texts, *flags])
    yield rerun(options, "bench", "--seed", OTHER_SEED, *latency)[0]
    yield rerun(options, "eval", "--task", "agreement", "--dataset", options.eval_dataset, *accuracy)[0]


def grid(options: argparse.Namespace, flags: Sequence[str]) -> Iterator[Check]:
    flags = ["--recipe", options.recipe, "--require", options.latency, *flags]
    yield tune(options, flags)
    check, tuned = rerun(options, "bench", "--seed", OTHER_SEED, "--require", options.latency)
    yield check
    axes = (f"--sweep={axis}" for axis in options.grid or GRID)
    best = llmctl(options.folder / "grid.json", "bench", *flags, *axes)
    if not best["met"]:
        raise SystemExit("no setting of the grid met the limit")
    share = tuned[SPEED] / best[SPEED]
    rival = (
        f"{best[SPEED]:,.0f} at {best['setting']}, the best of {len(best['runs'])} in {best['wall_s']:.0f} s"
    )
    yield share >= 0.95, f"{tuned[SPEED]:,.0f} output tokens/s is {share:.1%} of {rival}"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = top.add_subparsers(required=True)
    first, second = (commands.add_parser(name, allow_abbrev=False) for name in ("limits", "grid"))
    for command, check, budget in ((first, limits, 300), (second, grid, 180)):
        command.set_defaults(check=check)
        command.add_argument("--budget", type=float, default=budget)
        command.add_argument("--latency", default="tpot_ms.p99<=20")
        command.add_argument("--folder", type=Path, default=Path("reports", check.__name__))
    first.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    first.add_argument("--accuracy", default="perplexity_ratio<=1.02")
    first.add_argument("--eval-dataset", default="cnn_dailymail")
    second.add_argument("--recipe", default="llama-3.1-8b-fp8-random.yaml")
    second.add_argument("--grid", action="append", metavar="KEY=A,B", help=f"in place of {' '.join(GRID)}")
    return top


if __name__ == "__main__":
    options, others = parser().parse_known_args()
    checks = list(options.check(options, ["--isl", "1000", "--osl", "200", *others]))
    for passed, text in checks:
        print("ok    " if passed else "FAILED", text)
    raise SystemExit(not all(passed for passed, _ in checks))
