"""An engine folder's manifest.json."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, field_validator

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.host.files import read_json

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
CHECKPOINT = "checkpoint"
PLANS = "plans"
PROBES = "plans/probes.safetensors"
"""Reference logits, for the single plan of full TensorRT and for all plans of format version 1."""
CHECKS = "checks.safetensors"
"""Beside a rank's program: reference inputs and outputs for each of its plans."""
KERNELS = "kernels"
"""Beside a rank's program, if it was built on its target: what TensorRT-RTX compiled for that GPU."""


class FileEntry(BaseModel):
    size: int
    sha256: str


class PlanSpec(BaseModel):
    """What an engine's plans are compiled by, and for."""

    library: Literal["tensorrt-rtx", "tensorrt"]
    version: str
    targets: list[str]
    dtype: Literal["float32", "bfloat16", "float16"]

    def __str__(self) -> str:
        return f"{self.library} {self.version} for {', '.join(self.targets)}"


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    recipe: Recipe
    versions: dict[str, str]
    targets: list[str]
    """Empty in an engine without plans."""
    plans: PlanSpec | None
    calibration: dict[str, Any] | None
    """The text that the scales were measured on."""
    files: dict[str, FileEntry]
    """Every other file of the folder, by its relative path."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        for name in files:
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or not path.parts or set(name) & set("\\:\0"):
                raise ValueError(f"{name!r} is not a path inside the engine folder")
        return files

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not os.path.isdir(folder):
            raise InputError(f"{folder}: no such engine folder; `llmctl build` makes one")
        if not os.path.lexists(path):
            raise InputError(f"{folder} is not an engine: it has no {MANIFEST}; `llmctl build` makes one")
        values = read_json(path)
        version = values.get("format_version")
        if type(version) is not int or version < 1:
            raise InputError(f"{path} is not an engine's manifest: its format_version is {version!r}")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version}, but this llmctl reads only up to {FORMAT_VERSION}; "
                "upgrade llmctl, or build the engine again"
            )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(f"{path}: {key}: {first['msg']}; build the engine again") from None

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
