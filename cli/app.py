"""The `llmctl` command. Its modules import nothing heavy until a command runs."""

import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from llmctl import __version__
from llmctl.cli import cache, engines, measure, measure_compare, measure_eval, recipes, run, steps
from llmctl.cli.guard import DebugOption, guarded
from llmctl.runtime.parallel.leader import Leader

app = typer.Typer(
    name="llmctl",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"llmctl {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    debug: DebugOption = False,
) -> None:
    """Take a Hugging Face model to a fast inference engine. Start with: llmctl run --recipe fp8.yaml Hello"""


COMMANDS: dict[str, Callable[..., None]] = {
    "quantize": steps.quantize,
    "build": steps.build,
    "run": run.run,
    "bench": measure.bench,
    "eval": measure_eval.evaluate,
    "compare": measure_compare.compare,
    "inspect": engines.inspect,
    "doctor": engines.doctor,
}
for name, command in COMMANDS.items():
    app.command(name)(guarded(command))

for name, module in {"recipes": recipes, "cache": cache}.items():
    group = typer.Typer(help=module.HELP, no_args_is_help=True)
    for verb, command in module.COMMANDS.items():
        group.command(verb)(guarded(command))
    app.add_typer(group, name=name)


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal's encoding lacks.
    # Leaving by an exception removes half-written folders and ends child processes.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    Leader.owns_process = True
    app(prog_name="llmctl")
