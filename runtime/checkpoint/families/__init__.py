"""Model families. Each reads its config.json, and picks the blocks of each layer."""

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.gemma3 import GEMMA3
from llmctl.runtime.checkpoint.families.granite import GRANITE, GRANITE_MOE
from llmctl.runtime.checkpoint.families.llama import LLAMA
from llmctl.runtime.checkpoint.families.mistral import MINISTRAL, MISTRAL
from llmctl.runtime.checkpoint.families.mixtral import MIXTRAL
from llmctl.runtime.checkpoint.families.qwen import QWEN2, QWEN3
from llmctl.runtime.checkpoint.families.qwen_moe import QWEN3_MOE
from llmctl.runtime.checkpoint.keys import Config

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "ministral": MINISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma3_text": GEMMA3,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
}
"""By config.json's `model_type`."""


def family_of(config: Config) -> Family:
    """The family that a config.json describes. Anything else is refused by name."""
    model_type = config.get("model_type")
    family = FAMILIES.get(str(model_type))
    architectures = config.get("architectures") or []
    if family and (
        not architectures or any(name in architectures for name in (family.architecture, *family.aliases))
    ):
        return family
    supported = ", ".join(known.architecture for known in FAMILIES.values())
    name = architectures[0] if architectures else f"model type {model_type!r}"
    raise InputError(f"{name} is not supported; llmctl runs {supported}")
