"""The formats of quantized weights. A new one is a module like base.Format, and a line here."""

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats import awq, compressed_tensors, gptq, modelopt
from llmctl.runtime.checkpoint.formats.base import Format

FORMATS: dict[str, Format] = {
    "modelopt": modelopt,
    "awq": awq,
    "gptq": gptq,
    "compressed-tensors": compressed_tensors,
}
"""By the `quant_method` of a checkpoint's config."""


def of(method: str) -> Format:
    if method not in FORMATS:
        raise InputError(f"{method!r} checkpoints are not supported, only {', '.join(FORMATS)}")
    return FORMATS[method]
