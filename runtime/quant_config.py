"""Which quantization a checkpoint declares."""

from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.files import read_json

QUANT_CONFIG = "hf_quant_config.json"


def declared_formats(folder: Path) -> tuple[str, str]:
    """The formats of the weights and of the cache."""
    declared = read_json(folder / QUANT_CONFIG, required=False).get("quantization")
    if declared is None:
        declared = read_json(folder / "config.json").get("quantization_config") or {}
        method = declared.get("quant_method", "modelopt")
        if method != "modelopt":
            raise InputError(f"{folder}: {method!r} checkpoints are not supported, only ModelOpt's FP8")
    scheme = declared.get("kv_cache_scheme") or {}
    by_scheme = "fp8" if (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) else scheme
    algo = str(declared.get("quant_algo") or "none").lower()
    kv_cache = str(declared.get("kv_cache_quant_algo") or by_scheme or "none").lower()
    for what, name in (("weights", algo), ("cache", kv_cache)):
        if name not in ("none", "fp8"):
            raise InputError(f"{folder}: the {what} format {name.upper()} is not supported, only FP8")
    return algo, kv_cache
