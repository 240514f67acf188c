"""Keeping a model's multi-token prediction head, which `transformers` neither loads nor saves."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.weight_files import MTP_FILE


def keep_mtp_head(original: Checkpoint, folder: Path) -> None:
    """It stays unquantized. A draft's errors cost only speed, and no calibration text reaches it."""
    tensors = {}
    for name, stored in original.tensors().items() if original.config.ships_mtp else ():
        if name.startswith("mtp."):
            with safe_open(stored.file, "pt") as file:
                tensors[name] = file.get_tensor(stored.name)
    if tensors:
        save_file(tensors, folder / MTP_FILE)
