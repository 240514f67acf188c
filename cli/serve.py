"""`llmctl serve`."""

import json
import logging
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from llmctl.cli.options import JsonOption, RecipeFlags

logger = logging.getLogger(__name__)


def _server(metavar: str, text: str, **bounds: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Server", **bounds)


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, _server("ADDRESS", "Where to listen. 0.0.0.0 is everywhere.")] = "127.0.0.1"
    port: Annotated[int, _server("N", "0 takes a free one.", min=0, max=65535)] = 8000
    api_key: Annotated[
        str | None, _server("KEY", "Require this of all but /health. Default: LLMCTL_API_KEY.")
    ] = None
    served_model_name: Annotated[
        str | None, _server("NAME", "What requests call the model. Default: the recipe's model.")
    ] = None
    lora: Annotated[list[str] | None, _server("NAME=DIR", "Serve an adapter as a model. Repeatable.")] = None
    replicas: Annotated[int | None, _server("N", "Run N engines on Ray, behind this port.", min=1)] = None
    max_queue: Annotated[
        int, _server("N", "Sequences that may wait beyond a full batch. More get a 429.", min=0)
    ] = 4096
    drain_timeout: Annotated[
        int, _server("SECONDS", "How long open requests may go on after SIGTERM.", min=0, max=86400)
    ] = 25


def serve(source: RecipeFlags, flags: ServerFlags, as_json: JsonOption = False) -> None:
    """Answer OpenAI's HTTP API, building the engine first if need be. Prints the URL once it is ready."""
    from llmctl.api.selection import meet_ranks, refuse_empty
    from llmctl.runtime.host.api_key import find_api_key
    from llmctl.runtime.parallel.torchrun import World
    from llmctl.serve.options import HttpOptions, Served

    refuse_empty(host=flags.host, **{"served-model-name": flags.served_model_name})
    http = HttpOptions(flags.host, flags.port, find_api_key(flags.api_key), flags.drain_timeout)
    recipe, opened = source.selection().load()
    served = Served.of(recipe, opened, flags.served_model_name, flags.lora or (), flags.max_queue)

    def announce(url: str) -> None:
        logger.info("Serving %s at %s/v1", ", ".join(served.names), url)
        print(json.dumps({"url": url, "models": served.names}) if as_json else url, flush=True)

    if flags.replicas:
        from llmctl.serve.replicas.gateway import serve_replicas

        serve_replicas(served, opened, http, flags.replicas, announce)
    elif (world := World.find()) and world.rank:  # Rank 0's part is played by its executor's process.
        meet_ranks(served.recipe, opened)
    else:
        from llmctl.serve.server import serve_engine

        serve_engine(served, http, announce)


def serve_executor(descriptor: int) -> None:
    """The process in which `serve` runs its executor."""
    from llmctl.serve.executor_main import run

    run(descriptor)
