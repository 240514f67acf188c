"""Run a module with some of the settings of `runtime/host/tuning.py` on, and the others off.

python -m tools.host_settings draw_graphs,spread_draws tools.speculation_cost
python -m tools.host_settings shipped/early_setup/all tools.startup

Choices that `/` separates run in turn, each in a process of its own, so one that fails stops no other.
"""

import argparse
import runpy
import subprocess
import sys
from dataclasses import asdict

from llmctl.runtime.host.tuning import HOST


def command(module: str, choice: str | None = None) -> list[str]:
    """By default with the settings of this process."""
    choice = choice or ",".join(name for name, is_on in asdict(HOST).items() if is_on) or "none"
    return [sys.executable, "-m", "tools.host_settings", choice, module]


def choose(choice: str) -> None:
    names = list(asdict(HOST))
    wanted = {"all": names, "none": [], "shipped": [name for name in names if getattr(HOST, name)]}
    chosen = wanted.get(choice, choice.split(","))
    if unknown := set(chosen) - set(names):
        raise SystemExit(f"no such setting: {', '.join(unknown)}; there are {', '.join([*names, *wanted])}")
    for name in names:
        setattr(HOST, name, name in chosen)


def compare(choices: list[str], module: str, arguments: list[str]) -> None:
    failed = []
    for choice in choices:
        print(f"== {choice}", flush=True)
        if subprocess.call([*command(module, choice), *arguments]):
            failed.append(choice)
    if failed:
        raise SystemExit(f"failed: {' and '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("choices", help="names with commas between them, or shipped, all or none")
    parser.add_argument("module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if "/" in args.choices:
        compare(args.choices.split("/"), args.module, args.arguments)
    else:
        choose(args.choices)
        sys.argv[1:] = args.arguments
        runpy.run_module(args.module, run_name="__main__", alter_sys=True)
