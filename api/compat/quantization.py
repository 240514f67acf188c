"""The other tools' names for quantization: what to make, or what a checkpoint must be already."""

from enum import StrEnum
from typing import Any

from llmctl.api.compat.rules import LackingError, Rule, Table, Values, choice, each, note, to, word
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.formats.modelopt import MixedStorage


class QuantAlgo(StrEnum):
    """TensorRT-LLM's schemes. Those that llmctl lacks are refused when they are used."""

    NO_QUANT = "NO_QUANT"
    FP8 = "FP8"
    FP8_PER_CHANNEL_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
    FP8_BLOCK_SCALES = "FP8_BLOCK_SCALES"
    W4A16 = "W4A16"
    W4A16_AWQ = "W4A16_AWQ"
    W4A16_GPTQ = "W4A16_GPTQ"
    W4A16_MXFP4 = "W4A16_MXFP4"
    NVFP4 = "NVFP4"
    MIXED_PRECISION = "MIXED_PRECISION"
    INT8 = "INT8"
    W4A8_AWQ = "W4A8_AWQ"
    W8A16 = "W8A16"
    W8A16_GPTQ = "W8A16_GPTQ"
    W8A8_SQ_PER_CHANNEL = "W8A8_SQ_PER_CHANNEL"
    W4A8_QSERVE_PER_GROUP = "W4A8_QSERVE_PER_GROUP"
    W4A8_QSERVE_PER_CHANNEL = "W4A8_QSERVE_PER_CHANNEL"
    W4A8_NVFP4_FP8 = "W4A8_NVFP4_FP8"
    W4A8_MXFP4_FP8 = "W4A8_MXFP4_FP8"
    W4A8_MXFP4_MXFP8 = "W4A8_MXFP4_MXFP8"
    W8A8_SQ_PER_TENSOR_PLUGIN = "W8A8_SQ_PER_TENSOR_PLUGIN"
    W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
    W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN"
    W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN = "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN"


STORED = "stored format"
"""Stands among the translated keys for what the checkpoint must be: an algo, or a `quant_method`."""

_MADE = {
    QuantAlgo.FP8: ("fp8", "tensor"),
    QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN: ("fp8", "channel"),
    QuantAlgo.FP8_BLOCK_SCALES: ("fp8", "block"),
    QuantAlgo.W4A16_AWQ: ("int4_awq", "tensor"),
}
"""Our algo and granularity."""
_READ = {
    QuantAlgo.W4A16: "int4",
    QuantAlgo.W4A16_GPTQ: "int4_gptq",
    QuantAlgo.W4A16_MXFP4: "mxfp4",
    QuantAlgo.NVFP4: "nvfp4",
    QuantAlgo.MIXED_PRECISION: "mixed",
}
_VLLM_METHODS = {
    **dict.fromkeys(("awq", "awq_marlin"), "int4_awq"),
    **dict.fromkeys(("gptq", "gptq_marlin"), "int4_gptq"),
    "modelopt_fp4": "nvfp4",
    **{method: method for method in ("modelopt", "compressed-tensors", "mxfp4")},
}
_OUR_ALGOS = ("none", "fp8", "int4_awq")
_NO_OTHER_CACHE = "the KV cache is kept in FP8, or in the type of the activations"


def _quantization(value: Any, beside: Values) -> Values:
    if not isinstance(value, str):
        return {"quantization": value}
    if word(value) in _VLLM_METHODS:
        return {STORED: _VLLM_METHODS[word(value)]}
    if word(value) not in _OUR_ALGOS:
        raise LackingError(
            f"llmctl makes {', '.join(_OUR_ALGOS[1:])}, and reads checkpoints of {', '.join(_VLLM_METHODS)}"
        )
    return {"quantization.algo": value}


def _group_size(size: Any, beside: Values) -> Values | str:
    awq = word(beside.get("quant_algo")) == word(QuantAlgo.W4A16_AWQ)
    return {"quantization.group_size": size} if awq else "it is for making W4A16_AWQ"


def _samples(_: Any, beside: Values) -> Values:
    batches, size = beside.get("calib_batches"), beside.get("calib_batch_size")
    counts = 512 if batches is None else batches, 1 if size is None else size
    if not all(type(count) is int for count in counts):
        raise LackingError("calib_batches and calib_batch_size take integers")
    return {"quantization.calibration.samples": counts[0] * counts[1]}


QUANTIZATION = Rule(_quantization)
KV_CACHE_DTYPE = choice(
    {
        "auto": {"kv_cache_config.dtype": "auto"},
        **{name: {"kv_cache_config.dtype": "fp8"} for name in ("fp8", "fp8_e4m3")},
    },
    lacking=_NO_OTHER_CACHE,
)
QUANT_CONFIG = Table(
    {
        "quant_algo": choice(
            {
                word(QuantAlgo.NO_QUANT): {},
                **{
                    word(name): {"quantization.algo": algo, "quantization.granularity": granularity}
                    for name, (algo, granularity) in _MADE.items()
                },
                **{word(name): {STORED: algo} for name, algo in _READ.items()},
            },
            lacking=f"llmctl makes {', '.join(_MADE)}, and also reads checkpoints of {', '.join(_READ)}",
        ),
        "kv_cache_quant_algo": choice(
            {"fp8": {"quantization.kv_cache": "fp8"}, "no_quant": {}}, lacking=_NO_OTHER_CACHE
        ),
        "group_size": Rule(_group_size),
        "exclude_modules": to("quantization.exclude_modules"),
        "smoothquant_val": note("it is for SmoothQuant", 0.5),
        **each("has_zero_point pre_quant_scale use_meta_recipe clamp_val", note("the format decides that")),
    }
)
CALIB_CONFIG = Table(
    {
        "calib_dataset": to("quantization.calibration.dataset"),
        **each("calib_batches calib_batch_size", Rule(_samples)),
        "calib_max_seq_length": to("quantization.calibration.max_seq_len"),
        "device": note("calibration runs on the GPU if there is one", "cuda"),
        "random_seed": note("calibration always takes the same texts", 1234),
        "tokenizer_max_seq_length": note("calib_max_seq_length alone cuts the texts", 2048),
    }
)


def require_stored(checkpoint: Checkpoint, key: str, wanted: str) -> None:
    if wanted not in (_algo(checkpoint), checkpoint.storage and checkpoint.storage.method):
        found = "not quantized" if checkpoint.algo == "none" else checkpoint.algo
        raise InputError(
            f"{key} says that the checkpoint is {wanted}, but it is {found}; name such a checkpoint, or "
            f"leave {key} out"
        )


def quant_algo_of(checkpoint: Checkpoint) -> QuantAlgo | None:
    granularity = checkpoint.storage.granularity if checkpoint.storage and checkpoint.algo == "fp8" else None
    made = {scheme: name for name, scheme in _MADE.items()}.get((_algo(checkpoint), granularity or "tensor"))
    return made or {algo: name for name, algo in _READ.items()}.get(_algo(checkpoint))


def _algo(checkpoint: Checkpoint) -> str:
    return "mixed" if isinstance(checkpoint.storage, MixedStorage) else checkpoint.algo
