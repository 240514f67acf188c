"""Calibration from end to end: choose the text, measure the ranges, export, and see what was lost."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmctl.quant import modelopt_steps
from llmctl.quant.experts import watching_experts
from llmctl.quant.memory import release_memory
from llmctl.quant.own_samples import own_samples
from llmctl.quant.perplexity import model_perplexity, runtime_perplexity, streamed_perplexity
from llmctl.quant.placement import spread_of, working_dtype
from llmctl.quant.record import CalibrationRecord
from llmctl.quant.samples import dataset_samples
from llmctl.quant.settings import sample_count
from llmctl.quant.smoothing import finish_awq
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import CalibrationConfig, Recipe
from llmctl.runtime.backends.device import default_device, is_out_of_memory, require_fp8
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.data.hub_sets import HubUnreachableError
from llmctl.runtime.host.files import read_json
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

HELD_OUT = {"cpu": 4, "cuda": 16}


def calibrate(recipe: Recipe, source: Checkpoint, folder: Path) -> None:
    """Write the quantized weights, their config and calibration.json into a folder."""
    device = default_device()
    assert recipe.quantization
    if "fp8" in (recipe.quantization.algo, recipe.quantization.kv_cache):
        require_fp8(device)
    # Not cuDNN's attention, which plans anew for every length, and so for every sampled token.
    attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with (
        sdpa_kernel(attention),
        _advising(device, about_samples=False),
        TemporaryDirectory(dir=folder) as scratch,
    ):
        _calibrate(recipe, source, folder, device, Path(scratch))
    for file in folder.iterdir():  # safetensors makes its files private, whatever the umask.
        shutil.copymode(folder / "config.json", file)


@contextmanager
def _advising(device: torch.device, *, about_samples: bool) -> Iterator[None]:
    """Explain a lack of memory that no smaller pass could avoid."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if device.type == "cuda":
            place = "the GPU"
            remedy = (
                "calibrate on the CPU with `CUDA_VISIBLE_DEVICES= llmctl quantize` and the same recipe, "
                "after which commands on the GPU take that checkpoint from the cache"
            )
        else:
            place, remedy = (
                "this machine",
                "run `llmctl quantize --output DIR` on a larger one, and use DIR as the model",
            )
        if about_samples:
            raise InputError(
                f"{place} ran out of memory while calibrating, even on one sample at a time; "
                f"lower quantization.calibration.max_seq_len, or {remedy}"
            ) from None  # With no cause, so that the outer `_advising` lets it pass.
        raise InputError(f"{place} ran out of memory holding the model for calibration; {remedy}") from error


def _calibrate(recipe: Recipe, source: Checkpoint, folder: Path, device: torch.device, scratch: Path) -> None:
    assert recipe.quantization
    wanted, config = recipe.quantization.calibration, source.config
    algo, count = recipe.quantization.algo, sample_count(recipe.quantization, device.type)
    extra, length = HELD_OUT[device.type], min(wanted.max_seq_len, config.max_positions - 1)
    tokenizer = load_tokenizer(source.folder, recipe.trust_remote_code)
    texts = _read_dataset(wanted, tokenizer, count + extra, length, config.vocab_size)

    dtype = working_dtype(config, device)
    reader = WeightReader(source, dtype, device, mapped=True)
    for index, _ in enumerate(reader.model().layers):
        # Reading refuses missing and damaged tensors, which `transformers` would replace or let through.
        reader.plugin_weights_of(index)
    del reader
    release_memory()
    spread = spread_of(config, dtype, device, scratch)
    model = modelopt_steps.load_model(source, dtype, device, spread)
    if algo == "int4_awq" and any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(  # ModelOpt's export smooths the weights again, and can't reach those that are away.
            f"int4_awq needs the whole model in {'the GPUs' if device.type == 'cuda' else 'memory'}, "
            "and it does not fit; use algo: fp8, or run `llmctl quantize --output DIR` on a larger machine"
        )
    dataset = wanted.dataset if texts else "self"
    with _advising(device, about_samples=True):
        pool = texts or own_samples(model, config, tokenizer, count + extra, length)
        samples, held_out, held_out_from = pool[:count], pool[count:], dataset
        if len(samples) < count and wanted.samples != "auto":
            logger.warning("%s holds only %d of the %d samples asked for", dataset, len(samples), count)
        if not held_out:
            held_out, held_out_from = own_samples(model, config, tokenizer, extra, length), "self"

        before = model_perplexity(model, held_out)
        static = recipe.quantization.granularity == "tensor"
        if static or recipe.quantization.kv_cache == "fp8":
            logger.info("Calibrating on %d samples of %s (%s)", len(samples), dataset, device.type)
        else:
            logger.info("Inputs will be scaled by their own peaks, so no text is needed but for the check")
            samples = []
        with watching_experts(model) as coverage:
            modelopt_steps.measure_ranges(model, recipe.quantization, config, samples)
    modelopt_steps.export(model, _stored_dtype(source), folder)
    if algo == "int4_awq":
        finish_awq(source, Checkpoint.open(folder))
    del model
    release_memory()

    logger.info("Checking the checkpoint on held-out text")
    too_large = spread or (device.type == "cpu" and dtype != torch.float32)  # A CPU's engine is in float32.
    perplexity = streamed_perplexity if too_large else runtime_perplexity
    CalibrationRecord(
        dataset=dataset,
        fallback_from=None if dataset == wanted.dataset else wanted.dataset,
        samples=len(samples),
        tokens=sum(map(len, samples)),
        device=device.type,
        held_out=held_out_from,
        held_out_tokens=sum(len(sample) - 1 for sample in held_out),
        perplexity_before=before,
        perplexity_after=perplexity(Checkpoint.open(folder), held_out, device),
        unseen_experts=coverage.unseen if algo == "fp8" and static else None,
    ).write(folder)


def _read_dataset(
    wanted: CalibrationConfig, tokenizer: Tokenizer | None, count: int, length: int, vocab_size: int
) -> list[list[int]]:
    """Empty if the model's own samples are to be used."""
    if wanted.dataset == "self":
        return []
    try:
        return dataset_samples(wanted.dataset, tokenizer, count, length, vocab_size)
    except HubUnreachableError as error:
        if wanted.fallback is None:
            raise LlmctlError(f"{error}, or set quantization.calibration.fallback: self") from error
        logger.warning("%s. Calibrating on the model's own samples, as the recipe allows", error)
        return []


def _stored_dtype(source: Checkpoint) -> torch.dtype:
    config = read_json(source.folder / "config.json")
    config = {**(config.get("text_config") or {}), **{key: value for key, value in config.items() if value}}
    name = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, name) if name in ("bfloat16", "float16") else torch.float32
