"""The calls into ModelOpt: measuring ranges, exporting, and its own simulation of an export."""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig
from transformers.utils import logging as transformers_logging

from llmctl.quant.experts import expert_quantizer
from llmctl.quant.memory import shrinking
from llmctl.quant.placement import Spread
from llmctl.quant.rules import modelopt_config
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import QuantizationConfig
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.weight_files import NAMING_KEY
from llmctl.runtime.host.progress import progress
from llmctl.runtime.models.text_config import text_config
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.fp8 import FP8_MAX

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
TOKENS_A_PASS = {"cpu": 512, "cuda": 8192}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """ModelOpt prints to stdout, which is for results. What it says goes to the debug log."""
    bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    theirs = logging.getLogger("modelopt")
    level = theirs.level
    theirs.setLevel(level if logger.isEnabledFor(logging.DEBUG) else logging.ERROR)
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as warned:
        try:
            yield
        finally:
            logger.debug("%s", "\n".join([printed.getvalue(), *(str(each.message) for each in warned)]))
            theirs.setLevel(level)
            if bars:
                transformers_logging.enable_progress_bar()


def _import_apart(name: str) -> ModuleType:
    """On a thread. PuLP, which ModelOpt imports, keeps a traceback and so all its callers' locals."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(import_module, name).result()


def load_model(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, spread: Spread | None = None
) -> Any:
    """The model as `transformers` itself defines it, holding the very tensors that the runtime would read."""
    config = text_config(checkpoint)
    vars(config).pop(NAMING_KEY, None)  # The export has its own files.
    files = {file: load_file(file) for file in checkpoint.weight_files()}
    tensors = {name: files[file][stored] for name, (file, stored) in checkpoint.tensors().items()}
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with _quiet():
        model, outcome = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            **(spread.arguments() if spread else {"device_map": {"": device}}),
        )
    if missing := sorted(outcome["missing_keys"]):  # `transformers` has filled them with random numbers.
        raise InputError(f"{checkpoint.folder}: the tensor {missing[0]} is missing from the checkpoint")
    if model.device.type != device.type:
        raise MemoryError("the device has no room for the embedding and one layer")
    if WeightReader(checkpoint, dtype, CPU, mapped=True).has_own_head():
        model.config.tie_word_embeddings = False  # The stored head overruled it, and the export must say so.
    if config.model_type == "gpt_oss":  # ModelOpt finds its experts' inputs only in the plain loop.
        model.set_experts_implementation("eager")
    return model.eval()


def measure_ranges(
    model: Any, wanted: QuantizationConfig, config: ModelConfig, samples: Sequence[Sequence[int]]
) -> None:
    """Put ModelOpt's quantizers into the model, each set to the largest magnitude that it meets.

    AWQ goes through the samples again, to search for the smoothing under which rounding hurts least.
    """
    labels = iter(["Calibrating"])

    def run_samples(model: Any) -> None:
        run = partial(_run_passes, model, samples, next(labels, "Searching for the smoothing"))
        if wanted.algo == "int4_awq":
            # ModelOpt weighs each pass alike, whatever it holds. With one sample in each, every sample
            # counts the same on any device, and no pass could be smaller.
            run(1)
        else:
            shrinking(TOKENS_A_PASS[model.device.type], run)  # A maximum does not mind a repeated sample.

    with _quiet(), torch.no_grad():
        mtq = _import_apart("modelopt.torch.quantization")
        mtq.quantize(model, modelopt_config(wanted, config), run_samples)


def _run_passes(model: Any, samples: Sequence[Sequence[int]], label: str, tokens: int) -> None:
    """Only samples of one length share a pass, because padding would be measured too.

    The longest come first, so that a lack of memory shows at once.
    """
    with progress(label, len(samples)) as advance:
        for length, group in itertools.groupby(sorted(samples, key=len, reverse=True), key=len):
            for batch in torch.tensor(list(group)).split(tokens // length or 1):
                model(batch.to(model.device), use_cache=False, logits_to_keep=1)
                advance(len(batch))


def export(model: Any, stored_as: torch.dtype, folder: Path) -> None:
    """Write a standard ModelOpt checkpoint, with what is not quantized in `stored_as`."""
    for parameter in model.parameters():  # Not `model.to`, which would round the measured ranges too.
        parameter.data = parameter.data.to(stored_as)
    for module in model.modules():  # An AWQ export runs the model, so its smoothing needs the same type.
        if (smoothing := getattr(module, "pre_quant_scale", None)) is not None:
            smoothing.data = smoothing.data.to(stored_as)
    model.config.dtype = stored_as
    model.generation_config = GenerationConfig()  # Many published ones are too sloppy to be saved again.
    with _quiet(), torch.no_grad():
        _import_apart("modelopt.torch.export").export_hf_checkpoint(model, dtype=stored_as, export_dir=folder)


def simulation(
    original: Path,
    quantized: Path,
    device: torch.device | None = None,
    wanted: QuantizationConfig | None = None,
) -> Any:
    """ModelOpt's own simulation of an FP8 export: the original model in float32, under the export's scales.

    It shares no arithmetic with llmctl's runtime, so it is what that is checked against.
    `wanted` is needed if the export has exclusions, or another granularity than `tensor`.
    """
    checkpoint = Checkpoint.open(quantized)
    if checkpoint.algo not in ("none", "fp8"):
        raise InputError(f"{quantized} is {checkpoint.algo}; only FP8 exports can be simulated")
    wanted = wanted or QuantizationConfig.from_dict(
        {"algo": checkpoint.algo, "kv_cache": checkpoint.kv_cache}
    )
    model = load_model(Checkpoint.open(original), torch.float32, device or CPU)
    measure_ranges(model, wanted, checkpoint.config, [[0, 1]])
    quantizers = {
        "weight_scale": "weight_quantizer",
        "input_scale": "input_quantizer",
        "k_proj.k_scale": "k_bmm_quantizer",
        "v_proj.v_scale": "v_bmm_quantizer",
    }
    for file in checkpoint.weight_files():
        for name, scale in load_file(file).items():
            quantizer = expert_quantizer(model, name)
            for suffix, quantizer_name in quantizers.items():
                if quantizer is None and name.endswith(suffix):
                    quantizer = model.get_submodule(name.removesuffix(suffix) + quantizer_name)
            # ModelOpt has found the scales of channels and blocks in the weights themselves.
            if quantizer is not None and (wanted.granularity == "tensor" or "weight" not in name):
                quantizer.amax = (scale.float() * FP8_MAX).reshape(quantizer.amax.shape).to(model.device)
    return model
