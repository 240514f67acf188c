"""The formats of quantized weights, as far as a checkpoint's config describes them.

Nothing here imports torch, so that a variant is refused before any weights are downloaded. The other half
of each format, which reads its tensors, is in `runtime/weights/formats`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from llmctl.runtime.checkpoint.formats.base import Storage

FORMATS: dict[str, Callable[[dict[str, Any]], Storage | None]] = {
    "modelopt": modelopt.declare,
    "awq": awq.declare,
    "gptq": gptq.declare,
    "compressed-tensors": compressed_tensors.declare,
    "fp8": fp8.declare,
    "mxfp4": mxfp4.declare,
}
"""By `quant_method`. Each understands a quantization config, or raises an InputError naming the variant."""


def declare(config: dict[str, Any]) -> Storage | None:
    """How the weights are stored under this quantization config. None if they are not quantized."""
    if config and "quant_method" not in config and not config.keys() & modelopt.KEYS:
        raise InputError(
            f"a quantization config with {', '.join(sorted(config)[:4])} but no quant_method "
            f"is not supported, only {', '.join(FORMATS)}"
        )
    method = str(config.get("quant_method", "modelopt")).lower()
    if method not in FORMATS:
        raise InputError(f"{method!r} checkpoints are not supported, only {', '.join(FORMATS)}")
    storage = FORMATS[method](config)
    return storage and replace(storage, excluded=_excluded(config))


def _excluded(config: dict[str, Any]) -> tuple[str, ...]:
    """Each maker has its own key. A short name, such as `gate`, may lie anywhere."""
    keys = ("exclude_modules", "ignore", "modules_to_not_convert", "ignored_layers")
    names = [str(name) for key in keys for name in config.get(key) or ()]
    return *names, *(f"*.{name}" for name in names if "layers." not in name and "blocks." not in name)
