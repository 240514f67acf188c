"""A tokenizer's files, and reading them with `transformers`."""

from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import LFS_POINTER

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
"""Patterns, relative to a model's folder."""


def tokenizer_files(folder: Path) -> list[Path]:
    return [file for pattern in TOKENIZER_FILES for file in sorted(folder.glob(pattern)) if file.is_file()]


def from_transformers(folder: Path, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The `tokenizers` library raises nothing more specific.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{folder}: the tokenizer is Python code that came with the model; "
                "if you trust it, set trust_remote_code: true"
            ) from error
        for file in tokenizer_files(folder):
            if file.stat().st_size < 1024 and file.read_bytes().startswith(LFS_POINTER):
                raise InputError(
                    f"{file} is a Git LFS pointer, not a tokenizer; run `git lfs pull`"
                ) from None
        raise InputError(f"{folder}: the tokenizer can't be read ({error}); fetch it again") from error
