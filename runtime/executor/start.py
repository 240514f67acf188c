"""From a checkpoint and a recipe to a running executor."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import torch

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.base import BackendFactory
from llmctl.runtime.backends.device import (
    default_device,
    device_identity,
    device_name,
    is_out_of_memory,
    require_fp8,
    resolve_dtype,
)
from llmctl.runtime.backends.sharded import with_whole_vocabulary
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.cache_tensors import cache_dtype, cache_groups
from llmctl.runtime.executor.capacity import check_capacity
from llmctl.runtime.executor.drafter import Drafter
from llmctl.runtime.executor.drafters.choice import load_drafter
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.host.team import ALONE, Team
from llmctl.runtime.lora.adapter import projections
from llmctl.runtime.lora.pool import rank_bytes
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.headroom import Headroom
from llmctl.runtime.scheduler.memory_plan import Footprint, MemoryPlan
from llmctl.runtime.scheduler.speculation_checks import check_speculation
from llmctl.runtime.text.tokenizer import load_tokenizer
from llmctl.runtime.weights.fp8 import FP8

logger = logging.getLogger(__name__)


def start_executor(
    checkpoint: Checkpoint,
    recipe: Recipe,
    make_backend: BackendFactory | None = None,
    device: torch.device | None = None,
) -> InprocClient:
    """In this process alone. By default with `torch`, on the GPU if there is one."""
    tokenizer = load_tokenizer(checkpoint.folder, recipe.trust_remote_code)
    return InprocClient(
        *start_runner(checkpoint, recipe, make_backend, device or default_device()), tokenizer
    )


def start_runner(
    checkpoint: Checkpoint,
    recipe: Recipe,
    make_backend: BackendFactory | None,
    device: torch.device,
    team: Team = ALONE,
) -> tuple[Runner, MemoryPlan]:
    """Load the model, size the KV cache, and warm up.

    The steps that warm up and are captured follow from the recipe, so a team's ranks run the same ones.
    """
    devices = team.gather(device_identity(device))
    dtype = resolve_dtype(recipe.dtype, checkpoint.config, device.type == "cuda")
    limits = Limits.resolve(checkpoint.config, recipe.build, recipe.runtime)
    setup = Setup(checkpoint, device, dtype, limits, recipe.runtime.model_copy(deep=True), len(set(devices)))
    if recipe.build.enable_lora:
        setup.options.max_loras = setup.options.loras_a_step
    if "fp8" in checkpoint.algos or cache_dtype(setup) == FP8:
        require_fp8(device)
    check_speculation(checkpoint.config, setup.options, limits.max_seq_len)
    check_capacity(setup)
    for key, reason in setup.options.idle_keys(device.type == "cuda").items():
        logger.warning("runtime.%s has no effect: %s", key, reason)
    remedy = "the weights do not fit; quantize the model, or free the card"
    try:
        with _waking_triton(device):
            own = (make_backend or TorchBackend)(setup)
        backend = with_whole_vocabulary(own, setup)
        if setup.options.torch_compile and backend.name != TorchBackend.name:
            logger.warning("runtime.torch_compile has no effect on the %s back end", backend.name)
        remedy = "lower runtime.max_num_tokens or runtime.max_batch_size"
        runner = _runner_type(device)(setup, backend)
        runner.drafter = load_drafter(runner, own)
        weight_bytes = max(team.gather(backend.weight_bytes))  # Also keeps a rank from measuring too early.
        room = runner.headroom()
        room = replace(room, free_bytes=room.free_bytes // devices.count(devices[team.rank]))
        plan = plan_memory(setup, weight_bytes, Headroom.least(team.gather(room)), runner.drafter)
        logger.info("Memory plan%s: %s", f" of each of {team.size} ranks" if team.size > 1 else "", plan)
        remedy = "lower runtime.kv_cache_config.free_gpu_memory_fraction"
        runner.allocate(plan)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"the {device_name(device)} ran out of memory: {remedy}") from error
    return runner, plan


def plan_memory(
    setup: Setup, weight_bytes: int, room: Headroom, drafter: Drafter | None = None
) -> MemoryPlan:
    items = setup.dtype.itemsize, cache_dtype(setup).itemsize
    sizes = Footprint(weight_bytes, *items, rank_bytes(setup), len(projections(setup.checkpoint)))
    if drafter:
        sizes = replace(sizes, weights=weight_bytes + drafter.weight_bytes, draft_token=drafter.token_bytes)
    return MemoryPlan.make(cache_groups(setup), setup.limits, setup.options, sizes, room)


@contextmanager
def _waking_triton(device: torch.device) -> Iterator[None]:
    """On a thread, while the weights load."""
    with ThreadPoolExecutor() as pool:
        if device.type == "cuda":
            from llmctl.runtime.kernels.waking import wake_triton

            pool.submit(wake_triton, device)
        yield


def _runner_type(device: torch.device) -> type[Runner]:
    if device.type != "cuda":
        return Runner
    from llmctl.runtime.executor.gpu_runner import GpuRunner

    return GpuRunner
