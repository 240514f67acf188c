"""Keeping a model's multi-token prediction head, which `transformers` neither loads nor saves."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.weight_files import MTP_FILE


def keep_mtp_head(original: Checkpoint, folder: Path) -> None:
    """It stays unquantized. A draft's errors cost only speed, and no calibration text reaches it."""
    stored = original.tensors() if original.config.ships_mtp else {}
    head = {name: each for name, each in stored.items() if name.startswith("mtp.")}
    tensors: dict[str, torch.Tensor] = {}
    for path in {each.file for each in head.values()}:
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(each.name) for name, each in head.items() if each.file == path}
    if tensors:
        save_file(tensors, folder / MTP_FILE)
