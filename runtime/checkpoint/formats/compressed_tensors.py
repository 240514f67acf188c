"""What the config of a compressed-tensors checkpoint declares, as llm-compressor writes it."""

from dataclasses import dataclass
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size

WEIGHTS = {"FP8 per tensor": False, "FP8 per channel": True}
INPUTS = {"FP8 per tensor": False, "dynamic FP8 per token": True}
INT4_WEIGHTS = {f"{kind}INT4 per {unit}" for kind in ("", "asymmetric ") for unit in ("group", "channel")}
NVFP4 = {"FP4 per tensor_group of 16", "FP4 per tensor_group of 16 (float8_e4m3fn scales)"}
PACKINGS = dict.fromkeys(INT4_WEIGHTS, ("pack-quantized",)) | dict.fromkeys(NVFP4, ("nvfp4-pack-quantized",))


@dataclass(frozen=True, kw_only=True)
class Fp8Storage(Storage):
    per_channel: bool
    per_token: bool


@dataclass(frozen=True, kw_only=True)
class Int4Storage(Storage):
    symmetric: bool
    desc_act: bool
    """Whether the inputs were grouped by their activations' sizes, as `weight_g_idx` then records."""

    @property
    def not_for_experts(self) -> str | None:
        return "compressed-tensors with actorder: group" if self.desc_act and self.group_size else None


def declare(config: dict[str, Any]) -> Storage | None:
    """A checkpoint without groups has quantized only its KV cache."""
    groups = list((config.get("config_groups") or {}).values())
    schemes = {
        tuple(describe_scheme(group.get(key)) for key in ("weights", "input_activations")) for group in groups
    }
    packings = {group.get("format") or config.get("format", "float-quantized") for group in groups}
    is_int4 = any(weights in INT4_WEIGHTS for weights, _ in schemes)
    fitting = (PACKINGS.get(weights, ("float-quantized", "naive-quantized")) for weights, _ in schemes)
    packed = sorted(packings.difference(*fitting))
    layouts = {_int4_storage(group["weights"]) for group in groups if is_int4 and group.get("weights")}
    targets = [target for group in groups for target in group.get("targets") or ()]
    strange = [scheme for scheme in sorted(schemes) if not _is_supported(*scheme)]
    for refused, variant in (
        (strange, "with {} weights and {} inputs".format(*strange[0]) if strange else ""),
        (max(len(schemes), len(layouts)) > 1, "with several schemes"),
        (packed, f"in the {', '.join(packed)} format"),
        (any("embed" in target.lower() for target in targets), "with a quantized embedding"),
        (config.get("moe_sparsity_config"), "with a moe_sparsity_config"),
        (any(group.get("output_activations") for group in groups), "with quantized outputs"),
        ((config.get("sparsity_config") or {}).get("format", "dense") != "dense", "with sparse storage"),
        (config.get("transform_config"), "with transforms"),
    ):
        if refused:
            raise InputError(
                f"compressed-tensors {variant} is not supported, only packed INT4 weights (W4A16), NVFP4, or "
                "FP8 weights per tensor or channel with FP8 inputs, static per tensor or dynamic per token"
            )
    if not schemes:
        return None
    if is_int4:
        return layouts.pop()
    weights, inputs = schemes.pop()
    if weights in NVFP4:
        return Storage("compressed-tensors", "nvfp4", 16)
    return Fp8Storage(
        "compressed-tensors",
        "fp8",
        granularity=weights.split()[-1],
        per_channel=WEIGHTS[weights],
        per_token=INPUTS[inputs],
    )


def _is_supported(weights: str, inputs: str) -> bool:
    if weights in NVFP4:
        return inputs == "unquantized" or inputs.removeprefix("dynamic ") in NVFP4
    return inputs == "unquantized" if weights in INT4_WEIGHTS else weights in WEIGHTS and inputs in INPUTS


def _int4_storage(weights: dict[str, Any]) -> Int4Storage:
    size = declared_group_size(weights.get("group_size") or -1)
    desc_act = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
    symmetric = weights.get("symmetric") is not False
    return Int4Storage("compressed-tensors", "int4", size, symmetric=symmetric, desc_act=desc_act)


def describe_scheme(arguments: dict[str, Any] | None) -> str:
    """How one tensor is quantized, in words that name every setting on which its values depend."""
    if not arguments:
        return "unquantized"
    words = [
        *["dynamic"] * bool(arguments.get("dynamic")),
        *["asymmetric"] * (arguments.get("symmetric") is False),
        f"{'FP' if arguments.get('type') == 'float' else 'INT'}{arguments.get('num_bits', 8)}",
    ]
    size = arguments.get("group_size")
    words += [
        "per",
        arguments.get("strategy") or ("channel" if size == -1 else "group" if size else "tensor"),
    ]
    if words[-1] == "tensor_group":
        words.append(f"of {size}")
    scale_type = str(arguments.get("scale_dtype") or "float32").removeprefix("torch.")
    if scale_type not in ("float32", "float16", "bfloat16"):
        words.append(f"({scale_type} scales)")
    return " ".join(words)
