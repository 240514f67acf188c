"""How a checkpoint's activations differ from those of the model that it was made from.

AWQ moves a factor for each channel out of a projection's weights and into the norm or projection before
it. The model computes the same, but an adapter that was trained on the original would not fit it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.weight_files import RESCALING_FILE

if TYPE_CHECKING:
    from torch import Tensor

    from llmctl.runtime.checkpoint.folder import Checkpoint


def adapter_frames(checkpoint: Checkpoint, part_name: str) -> tuple[Tensor | None, Tensor | None]:
    """The float32 factors by which a projection's input and output are the original model's times.

    They cover the whole projection, and None is 1 or unknown. The input is what the decoder hands to the
    product. So an adapter `B @ A` for the original is `(B * output[:, None]) @ (A / input)` here.
    """
    from safetensors import SafetensorError, safe_open

    path = checkpoint.folder / RESCALING_FILE
    if not path.is_file():
        return None, None
    try:
        with safe_open(path, "pt") as file:
            names = set(file.keys())
            inputs, outputs = (
                file.get_tensor(name) if name in names else None
                for name in (f"{part_name}.input", f"{part_name}.output")
            )
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); quantize the model again") from None
    return inputs, outputs
