"""From a checkpoint and a recipe to a running executor."""

import logging

import torch

from llmctl.recipes.errors import LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.base import BackendFactory, Setup
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.cache.memory import MemoryPlan
from llmctl.runtime.cache.tensors import cache_dtype
from llmctl.runtime.checkpoint import Checkpoint
from llmctl.runtime.device import default_device, device_name, require_fp8, resolve_dtype
from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.fp8 import FP8
from llmctl.runtime.limits import Limits
from llmctl.runtime.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def start_executor(
    checkpoint: Checkpoint,
    recipe: Recipe,
    make_backend: BackendFactory | None = None,
    device: torch.device | None = None,
) -> Executor:
    """Load the model, size the cache, and warm up. By default with `torch`, on the GPU if there is one."""
    device = device or default_device()
    dtype = resolve_dtype(recipe.dtype, checkpoint.config, device.type == "cuda")
    limits = Limits.resolve(checkpoint.config, recipe.build, recipe.runtime)
    setup = Setup(checkpoint, device, dtype, limits, recipe.runtime.model_copy(deep=True))
    if recipe.build.enable_lora:
        setup.options.max_loras = setup.options.loras_a_step
    if checkpoint.algo == "fp8" or cache_dtype(setup) == FP8:
        require_fp8(device)
    for key, reason in setup.options.idle_keys(device.type == "cuda").items():
        logger.warning("runtime.%s has no effect: %s", key, reason)
    tokenizer = load_tokenizer(checkpoint.folder, recipe.trust_remote_code)
    remedy = "the weights do not fit; quantize the model, or free the card"
    try:
        backend = (make_backend or TorchBackend)(setup)
        if setup.options.torch_compile and backend.name != TorchBackend.name:
            logger.warning("runtime.torch_compile has no effect on the %s back end", backend.name)
        remedy = "lower runtime.max_num_tokens or runtime.max_batch_size"
        runner = _runner_type(device)(setup, backend)
        plan = MemoryPlan.make(setup, backend.weight_bytes, runner.headroom())
        logger.info("Memory plan: %s", plan)
        remedy = "lower runtime.kv_cache_config.free_gpu_memory_fraction"
        runner.allocate(plan)
    except torch.OutOfMemoryError as error:
        raise LlmctlError(f"the {device_name(device)} ran out of memory: {remedy}") from error
    return Executor(runner, plan, tokenizer)


def _runner_type(device: torch.device) -> type[Runner]:
    if device.type != "cuda":
        return Runner
    from llmctl.runtime.executor.gpu_runner import GpuRunner

    return GpuRunner
