"""Executors and checkpoints for the benchmark's tests."""

import json
import shutil

import torch

from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.executor.start import start_executor

CPU = torch.device("cpu")


def start(folder, device=CPU, **keys):
    recipe = Recipe.from_dict({"model": str(folder), "build": {"max_batch_size": 8}, **keys})
    return start_executor(Checkpoint.open(folder), recipe, device=device)


def random_fp8_model(source, folder):
    """The shape of the model in `source`, with random FP8 weights and no tokenizer."""
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    (folder / RANDOM_WEIGHTS).write_text(json.dumps({"seed": 0}))
    formats = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (folder / QUANT_CONFIG).write_text(json.dumps({"quantization": formats}))
    return folder
