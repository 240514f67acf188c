"""The adapters that a workload's requests use in turn."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.peft_config import CONFIG, PeftConfig
from llmctl.runtime.scheduler.request import LoRARequest

if TYPE_CHECKING:
    from llmctl.runtime.executor.inproc_client import InprocClient
    from llmctl.runtime.lora.adapter import Adapter


def adapter_sources(spec: str) -> list[Path | int]:
    """What `bench.lora` names: checked folders, or the rank of each random adapter."""
    if match := re.fullmatch(r"random:([1-9]\d{0,3}):([1-9]\d{0,3})", spec.lower()):
        return [int(match[2]) for _ in range(int(match[1]))]
    if not Path(spec).is_dir():
        raise InputError(f"lora: {spec!r} is neither a folder nor random:COUNT:RANK")
    inside = [] if Path(spec, CONFIG).exists() else sorted(Path(spec).glob(f"*/{CONFIG}"))
    return [PeftConfig.read(folder).folder for folder in [file.parent for file in inside] or [Path(spec)]]


def load_adapters(executor: InprocClient, spec: str | None) -> list[Adapter]:
    from llmctl.runtime.lora.adapter import random_adapter

    return [
        random_adapter(executor.setup.checkpoint, source, number)
        if isinstance(source, int)
        else executor.adapters.get(LoRARequest(str(source), number, source))
        for number, source in enumerate(adapter_sources(spec) if spec else ())
    ]
