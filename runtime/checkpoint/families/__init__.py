"""Model families. Each reads its config.json, and picks the blocks of each layer."""

from dataclasses import replace

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.gemma3 import GEMMA3
from llmctl.runtime.checkpoint.families.gemma4 import GEMMA4
from llmctl.runtime.checkpoint.families.gpt_oss import GPT_OSS
from llmctl.runtime.checkpoint.families.granite import GRANITE, GRANITE_MOE
from llmctl.runtime.checkpoint.families.llama import LLAMA
from llmctl.runtime.checkpoint.families.mistral import MINISTRAL, MINISTRAL3, MISTRAL
from llmctl.runtime.checkpoint.families.mixtral import MIXTRAL
from llmctl.runtime.checkpoint.families.qwen import QWEN2, QWEN3
from llmctl.runtime.checkpoint.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from llmctl.runtime.checkpoint.families.qwen_moe import QWEN3_MOE
from llmctl.runtime.checkpoint.families.wrapped import Wrapper
from llmctl.runtime.checkpoint.keys import Config

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "ministral": MINISTRAL,
    "ministral3": MINISTRAL3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gpt_oss": GPT_OSS,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
}
"""By config.json's `model_type`."""

WRAPPERS = {
    "mistral3": Wrapper(
        "Mistral3ForConditionalGeneration", ("mistral", "ministral", "ministral3"), tied=True
    ),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), tied=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",), tied=True),
}


def _unwrapped(wrapper: Wrapper, config: Config) -> Family:
    text = FAMILIES[wrapper.text_config(config)["model_type"]]
    return replace(
        text,
        architecture=wrapper.architecture,
        aliases=(text.architecture,),
        text_config=lambda outer: text.text_config(wrapper.text_config(outer)),
    )


def family_of(config: Config) -> Family:
    """The family that a config.json describes. Anything else is refused by name."""
    model_type = config.get("model_type")
    wrapper = WRAPPERS.get(str(model_type))
    family = _unwrapped(wrapper, config) if wrapper else FAMILIES.get(str(model_type))
    architectures = config.get("architectures") or []
    if family and (
        not architectures or any(name in architectures for name in (family.architecture, *family.aliases))
    ):
        return family
    known: list[Family | Wrapper] = [*FAMILIES.values(), *WRAPPERS.values()]
    supported = ", ".join(each.architecture for each in known)
    name = architectures[0] if architectures else f"model type {model_type!r}"
    raise InputError(f"{name} is not supported; llmctl runs {supported}")
