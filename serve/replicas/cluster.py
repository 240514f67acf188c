"""Joining the Ray cluster in RAY_ADDRESS, or starting one that keeps to this machine."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.host import machine
from llmctl.runtime.parallel.torchrun import World

logger = logging.getLogger(__name__)

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this is what binds Ray to loopback.
    "RAY_AUTH_MODE": "token",
    "RAY_COLOR_PREFIX": "0",
}


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise InputError("--replicas needs Ray; install llmctl's `ray` extra, as in pip install '.[ray]'")
    if World.find():
        raise InputError("--replicas starts its own ranks; run it without torchrun")


def address_to_join() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


@contextlib.contextmanager
def connected(recipe: Recipe, opened: Engine | None, replicas: int) -> Iterator[dict[str, Any]]:
    """Yields the resources that each replica takes."""
    ranks, address = recipe.build.tensor_parallel_size, address_to_join()
    if not address:
        if 0 < (gpus := machine.gpu_count()) < replicas * ranks:
            raise InputError(
                f"{replicas} replicas need {replicas * ranks} GPUs, and this machine has {gpus}; "
                "lower --replicas, or set RAY_ADDRESS to a larger cluster"
            )
        pipeline.engine_for(recipe, opened)  # Once, and with errors and progress on this terminal.
        os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))  # Read as Ray is imported.
    import ray

    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if not address:
            _start_local(Path(home), replicas)
        else:
            logger.info("Joining the Ray cluster at %s", address)
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Ray can't be reached ({error}); check RAY_ADDRESS, or unset it") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would change the exit status.
        yield {"num_cpus": 0, "num_gpus": ranks if ray.cluster_resources().get("GPU") else 0}


def _start_local(home: Path, replicas: int) -> None:
    """Even with statistics off, Ray asks the clouds' metadata services where it runs, unless a file in its
    home says so. So its own processes get a home with that file, and its workers get the user's back."""
    import ray

    logger.info("Starting Ray on this machine")
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // replicas)))
    for_workers = {"HOME": str(Path.home()), "OMP_NUM_THREADS": threads}
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": for_workers},
        )
    finally:
        os.environ["HOME"] = for_workers["HOME"]
