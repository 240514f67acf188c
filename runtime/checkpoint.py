"""What a checkpoint folder holds, read without importing torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.runtime.files import read_json
from llmctl.runtime.models.config import ModelConfig

if TYPE_CHECKING:
    from llmctl.runtime.plugins.base import Plugin

QUANT_CONFIG = "hf_quant_config.json"
RANDOM_WEIGHTS = "random_weights.json"
"""Holds `{"seed": N}` in a checkpoint whose weights are drawn at load time."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    algo: str
    """`none` or `fp8`."""
    kv_cache: str
    """`none` or `fp8`."""
    random_seed: int | None
    plugins: tuple[tuple[int, "Plugin"], ...] = ()
    """A user's plugins, each with the layer on whose MLP output it runs."""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        config = ModelConfig.from_folder(folder)
        seed = read_json(folder / RANDOM_WEIGHTS, required=False).get("seed")
        return cls(folder, config, *_quantization(folder), random_seed=seed)

    def weight_files(self) -> list[Path]:
        """The safetensors files, each of which exists."""
        if self.random_seed is not None:
            return []
        index = self.folder / "model.safetensors.index.json"
        shards = set(read_json(index, required=False).get("weight_map", {}).values())
        files = [self.folder / name for name in sorted(shards) or ["model.safetensors"]]
        for file in files:
            if shards and (file.parent != self.folder or not file.is_file()):
                raise InputError(f"{index} lists the shard {file.name}, which is not in that folder")
            if not file.is_file():
                raise InputError(f"{file}: no such file; llmctl reads weights as safetensors only")
        return files


def _quantization(folder: Path) -> tuple[str, str]:
    """The formats of the weights and of the cache."""
    declared = read_json(folder / QUANT_CONFIG, required=False).get("quantization")
    if declared is None:
        declared = read_json(folder / "config.json").get("quantization_config") or {}
        method = declared.get("quant_method", "modelopt")
        if method != "modelopt":
            raise InputError(f"{folder}: {method!r} checkpoints are not supported, only ModelOpt's FP8")
    scheme = declared.get("kv_cache_scheme") or {}
    by_scheme = "fp8" if (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) else scheme
    algo = str(declared.get("quant_algo") or "none").lower()
    kv_cache = str(declared.get("kv_cache_quant_algo") or by_scheme or "none").lower()
    for what, name in (("weights", algo), ("cache", kv_cache)):
        if name not in ("none", "fp8"):
            raise InputError(f"{folder}: the {what} format {name.upper()} is not supported, only FP8")
    return algo, kv_cache
