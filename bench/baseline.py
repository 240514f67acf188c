"""The same workload through `transformers`' `generate`."""

import gc
import logging
import time
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from llmctl.bench.baseline_experts import fill_experts
from llmctl.bench.workload import Workload
from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.checkpoint.inventory import EMBEDDING
from llmctl.runtime.models.text_config import text_config
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.reading import read_linear
from llmctl.runtime.weights.tensors import open_tensors

logger = logging.getLogger(__name__)

LARGEST_BATCH = 512
ENOUGH_SECONDS = 10.0
"""No new batch starts after this long: `generate` runs each batch alone, so more would repeat the figure."""


def load_model(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """The checkpoint as an unquantized model. `from_pretrained` ignores scales or needs other packages."""
    config = text_config(checkpoint)
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    tensors = open_tensors(checkpoint, device)
    if checkpoint.config.tied_embeddings and WeightReader(checkpoint, dtype, device).has_own_head():
        config.tie_word_embeddings = False
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in fill_experts(model, checkpoint, tensors):
        if parameter.dim() == 2 and not name.startswith(EMBEDDING):
            part = Part.whole(name.removesuffix(".weight"), *parameter.shape)
            parameter.copy_(
                read_linear(checkpoint, tensors, name, [part], torch.float32, biased=False).dense()
            )
        else:
            parameter.copy_(tensors.read(name, tuple(parameter.shape)))
    for index, layer in enumerate(checkpoint.config.layers):
        if layer.scalar:
            name = f"model.layers.{index}.{layer.scalar}"
            model.get_buffer(name).copy_(tensors.read(name, (1,)))
    # No EOS, and none of the model's own sampling.
    model.generation_config = GenerationConfig(pad_token_id=0)
    return model.eval()


def measure_transformers(
    checkpoint: Checkpoint, workload: Workload, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """Close the executor first: this needs the memory that its KV cache takes."""
    _release()
    try:
        model = load_model(checkpoint, dtype, device)
    except torch.OutOfMemoryError:
        raise LlmctlError("the unquantized model does not fit on this GPU; leave out --baseline") from None
    _release()
    size = _batch_size(checkpoint.config, workload, dtype, device)
    try:
        while True:
            logger.info("Timing transformers in batches of %d", size)
            try:
                return _timed(model, workload, size)
            except torch.OutOfMemoryError:
                if size == 1:
                    raise LlmctlError("transformers can't fit one request; leave out --baseline") from None
            size //= 2
            _release()
    finally:
        del model
        _release()


def generate(model: Any, prompts: list[list[int]], count: int, workload: Workload) -> list[list[int]]:
    """`count` more tokens for each prompt, sampled as the workload says."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    params = workload.first(1).sampling_params()[0]
    sampling: dict[str, Any] = {"do_sample": params.effective_temperature > 0}
    if sampling["do_sample"]:
        sampling["temperature"] = float(params.effective_temperature)
        sampling.update(top_k=params.top_k or 0, top_p=params.top_p or 1.0)
    output = model.generate(
        ids, attention_mask=mask.long().to(model.device), max_new_tokens=count, **sampling
    )
    return output[:, width:].tolist()


def _timed(model: Any, workload: Workload, size: int) -> dict[str, Any]:
    generate(model, [prompt[:32] for prompt in workload.prompts[: min(size, 8)]], 3, workload)
    done = tokens = 0
    start, duration = time.perf_counter(), 0.0
    while done < len(workload) and duration < ENOUGH_SECONDS:
        lengths = workload.output_lengths[done : done + size]
        outputs = generate(model, workload.prompts[done : done + size], max(lengths), workload)
        duration = time.perf_counter() - start
        tokens += sum(min(len(output), length) for output, length in zip(outputs, lengths, strict=True))
        done += len(lengths)
    return {
        "name": "transformers",
        "dtype": str(model.dtype).removeprefix("torch."),
        "batch_size": size,
        "num_requests": done,
        "output_tokens": tokens,
        "duration_s": duration,
        "output_tokens_per_s": tokens / duration,
    }


def _batch_size(model: ModelConfig, workload: Workload, dtype: torch.dtype, device: torch.device) -> int:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    prompt = max(map(len, workload.prompts))
    kept = model.sequence_bytes(prompt + max(workload.output_lengths), dtype.itemsize)
    fits = int(0.8 * free / (kept + prompt * model.activation_width * dtype.itemsize + 16 * model.vocab_size))
    return max(1, min(fits, LARGEST_BATCH, len(workload), workload.config.concurrency or LARGEST_BATCH))


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
