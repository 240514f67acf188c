"""Which files of a model's folder hold its weights."""

from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import read_json

RESCALING_FILE = "adapter_frames.tensors"
"""The factors that AWQ moved between projections, which adapters need. It is safetensors under another
suffix, since some programs take every `.safetensors` file for weights."""


def find_weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    shards = set(read_json(index, required=False).get("weight_map", {}).values())
    files = [folder / name for name in sorted(shards) or ["model.safetensors"]]
    for file in files:
        if shards and (file.parent != folder or not file.is_file()):
            raise InputError(f"{index} lists the shard {file.name}, which is not in that folder")
        if not file.is_file():
            raise InputError(f"{file}: no such file; llmctl reads weights as safetensors only")
    return files
