"""Which quantization a checkpoint declares."""

from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint import formats
from llmctl.runtime.checkpoint.formats import modelopt as modelopt_format
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.formats.compressed_tensors import describe_scheme
from llmctl.runtime.host.files import read_json

QUANT_CONFIG = "hf_quant_config.json"
OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them."""


def declared_formats(folder: Path, *, random: bool = False) -> tuple[Storage | None, str]:
    """How the weights are stored, if they are quantized, and the type of the KV cache: `none` or `fp8`."""
    try:
        declared = _quantization_config(folder, random)
        return formats.declare(declared), _kv_cache_type(declared)
    except InputError as error:
        raise InputError(str(error) if str(folder) in str(error) else f"{folder}: {error}") from None
    except (AttributeError, TypeError) as error:
        raise InputError(f"{folder}: the quantization config is malformed ({error})") from None


def _quantization_config(folder: Path, random: bool) -> dict[str, Any]:
    """ModelOpt's own file says more than config.json, but it is a leftover if that names another format.

    Random weights are always described by ModelOpt's file, whichever model they borrow their shape from.
    """
    in_config = read_json(folder / "config.json").get("quantization_config") or {}
    own_file = read_json(folder / QUANT_CONFIG, required=False)
    modelopt = own_file.get("quantization") or (own_file if own_file.keys() & modelopt_format.KEYS else {})
    another = str(in_config.get("quant_method")).lower() in formats.FORMATS.keys() - {"modelopt"}
    if modelopt and (random or not another):
        return modelopt
    for file, method in OLD_CONFIGS.items():
        if not in_config and (old := read_json(folder / file, required=False)):
            return {"quant_method": method, **old}
    return in_config


def _kv_cache_type(declared: dict[str, Any]) -> str:
    name, scheme = declared.get("kv_cache_quant_algo"), declared.get("kv_cache_scheme")
    if not name and isinstance(scheme, dict) and scheme:
        name = describe_scheme(scheme).removesuffix(" per tensor")
    name = str(name or scheme or "none")
    if name.lower() not in ("none", "fp8"):
        raise InputError(f"a KV cache in {name} is not supported, only FP8 with one static scale per tensor")
    return name.lower()
