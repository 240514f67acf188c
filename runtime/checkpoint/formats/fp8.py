"""What a config with `quant_method: fp8` declares, as Qwen, Mistral, AutoFP8 and `transformers` write it."""

from dataclasses import dataclass
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage

BLOCK = [128, 128]


@dataclass(frozen=True, kw_only=True)
class Fp8MethodStorage(Storage):
    dynamic: bool
    """Whether inputs are scaled by their own peaks, and not by stored scales."""


def declare(config: dict[str, Any]) -> Storage:
    block, scheme = config.get("weight_block_size"), str(config.get("activation_scheme", "dynamic")).lower()
    for refused, variant in (
        (scheme not in ("static", "dynamic"), f"the activation_scheme {scheme!r}"),
        (block not in (None, BLOCK), f"the weight_block_size {block!r}"),
        (block and scheme == "static", "blocks and static activations"),
        (config.get("fmt") not in (None, "e4m3"), f"the fmt {config.get('fmt')!r}"),
        (config.get("scale_fmt") not in (None, "float"), f"the scale_fmt {config.get('scale_fmt')!r}"),
        (config.get("expert_dtype") not in (None, "fp8"), f"the expert_dtype {config.get('expert_dtype')!r}"),
        (config.get("modules_to_convert"), "quantized embeddings (modules_to_convert)"),
    ):
        if refused:
            raise InputError(
                f"quant_method fp8 with {variant} is not supported, only e4m3 weights with one scale, "
                "or in 128x128 blocks with dynamic activations"
            )
    granularity, dynamic = "block" if block else "tensor", scheme == "dynamic"
    return Fp8MethodStorage("fp8", "fp8", granularity=granularity, dynamic=dynamic)
