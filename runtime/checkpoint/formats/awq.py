"""What the config of an AutoAWQ checkpoint declares."""

from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size, gptqmodel_variants


def declare(config: dict[str, Any]) -> Storage:
    bits = config.get("bits", config.get("w_bit", 4))
    packings = (str(config.get(key) or "gemm").lower() for key in ("version", "format", "checkpoint_format"))
    packing = next((each for each in packings if each != "gemm"), "gemm")
    packing = "llm-awq" if config.get("backend") == "llm-awq" else packing
    for refused, variant in (
        (bits != 4, f"with {bits} bits"),
        (packing != "gemm", f"in the {packing} packing"),
        (not config.get("zero_point", True), "without zero points"),
        *gptqmodel_variants(config),
    ):
        if refused:
            raise InputError(
                f"AWQ {variant} is not supported, only 4 bits with zero points in the gemm packing"
            )
    size = config.get("group_size", config.get("q_group_size", 128))
    return Storage("awq", "int4_awq", declared_group_size(size))
