"""The `llmctl` command. Its modules import nothing heavy until a command runs."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from llmctl import __version__
from llmctl.cli import (
    cache,
    engines,
    measure,
    measure_compare,
    measure_eval,
    plan,
    recipes,
    run,
    serve,
    steps,
    tune,
)
from llmctl.cli.guard import DebugOption, guarded, report_error
from llmctl.cli.options import our_flag
from llmctl.cli.streams import finish_stdout, protect_streams
from llmctl.recipes.errors import InputError
from llmctl.runtime.parallel.leader import Leader

app = typer.Typer(
    name="llmctl",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": our_flag,
    },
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
    "plan": plan.plan,
    "quantize": steps.quantize,
    "build": steps.build,
    "run": run.run,
    "serve": serve.serve,
    "bench": measure.bench,
    "eval": measure_eval.evaluate,
    "tune": tune.tune,
    "compare": measure_compare.compare,
    "inspect": engines.inspect,
    "doctor": engines.doctor,
}
for name, command in COMMANDS.items():
    app.command(name)(guarded(command, output_is_the_work=command is run.run))
app.command("serve-executor", hidden=True)(guarded(serve.serve_executor))

for name, module in {"recipes": recipes, "cache": cache}.items():
    group = typer.Typer(help=module.HELP, no_args_is_help=True)
    for verb, command in module.COMMANDS.items():
        group.command(verb)(guarded(command))
    app.add_typer(group, name=name)


def main() -> None:
    protect_streams()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Leaving by an exception removes half-written folders and ends child processes.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    Leader.owns_process = True
    try:
        app(prog_name="llmctl")
    except SystemExit as ending:
        if failure := finish_stdout():
            error = InputError(f"stdout could not be written: {failure.strerror}; redirect it elsewhere")
            status = report_error(error)
            sys.exit(ending.code or status)
        raise
