"""What the config of an AutoGPTQ or GPTQModel checkpoint declares."""

from dataclasses import dataclass
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size, gptqmodel_variants

ZERO_OFFSETS = {"gptq": 0x11111111, "gptq_v2": 0}
"""The first format stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows
from its neighbour, and only adding to whole words undoes that."""


@dataclass(frozen=True, kw_only=True)
class GptqStorage(Storage):
    packing: str
    desc_act: bool

    @property
    def not_for_experts(self) -> str | None:
        return "GPTQ with desc_act" if self.desc_act and self.group_size else None


def declare(config: dict[str, Any]) -> Storage:
    """`sym` needs no handling: a symmetric checkpoint stores its zeros too."""
    packing = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    packing = "marlin" if config.get("is_marlin_format") else packing
    for refused, variant in (
        (config.get("bits") != 4, f"with {config.get('bits')} bits"),
        (packing not in ZERO_OFFSETS, f"in the {packing} format"),
        *gptqmodel_variants(config),
    ):
        if refused:
            raise InputError(f"GPTQ {variant} is not supported, only plain 4-bit gptq and gptq_v2")
    size, desc_act = declared_group_size(config.get("group_size", 128)), bool(config.get("desc_act"))
    return GptqStorage("gptq", "int4_gptq", size, packing=packing, desc_act=desc_act)
