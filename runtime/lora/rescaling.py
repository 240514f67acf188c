"""How a checkpoint's activations differ from those of the model that it was made from.

AWQ moves a factor for each channel out of a projection's weights and into the norm or projection before
it. The model computes the same, but an adapter that was trained on the original would not fit it.
"""

from functools import lru_cache

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.weight_files import RESCALING_FILE

_parsed = lru_cache(maxsize=1)(load)


def rescaling_factors(checkpoint: Checkpoint, projection: str) -> tuple[Tensor | None, Tensor | None]:
    """The float32 factors by which a projection's input and its output exceed the original model's.

    They cover the whole projection, and None is 1 or unknown. The input is what the decoder hands to the
    GEMM. So an adapter `B @ A` for the original is `(B * output[:, None]) @ (A / input)` here.
    """
    if checkpoint.rescaling is None:
        return None, None
    try:
        factors = _parsed(checkpoint.rescaling)
    except SafetensorError as error:
        path = checkpoint.folder / RESCALING_FILE
        raise InputError(f"{path} is damaged ({error}); quantize the model again") from None
    return factors.get(f"{projection}.input"), factors.get(f"{projection}.output")
