"""Which quantization a checkpoint declares."""

from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint import formats
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.host.files import read_json

QUANT_CONFIG = "hf_quant_config.json"
OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them."""


def declared_formats(folder: Path) -> tuple[Storage | None, str]:
    """How the weights are stored, if they are quantized, and the format of the cache."""
    declared = read_json(folder / QUANT_CONFIG, required=False).get("quantization")
    declared = declared or read_json(folder / "config.json").get("quantization_config") or {}
    for file, method in OLD_CONFIGS.items():
        if not declared and (old := read_json(folder / file, required=False)):
            declared = {"quant_method": method, **old}
    try:
        return formats.declare(declared), _cache_format(declared)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    except (AttributeError, TypeError) as error:
        raise InputError(f"{folder}: the quantization config is malformed ({error})") from None


def _cache_format(declared: dict) -> str:
    name, scheme = declared.get("kv_cache_quant_algo"), declared.get("kv_cache_scheme")
    if not name and isinstance(scheme, dict) and scheme:
        name = f"{'FP' if scheme.get('type') == 'float' else 'INT'}{scheme.get('num_bits')}"
        if scheme.get("dynamic"):
            name = f"dynamic {name}"
        elif scheme.get("strategy", "tensor") != "tensor":
            name = f"{name} with a scale for each {scheme['strategy']}"
    name = str(name or scheme or "none")
    if name.lower() not in ("none", "fp8"):
        raise InputError(f"the cache format {name} is not supported, only FP8 with one scale a tensor")
    return name.lower()
