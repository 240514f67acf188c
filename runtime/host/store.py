"""The cache's folder, the small notes that are kept in it, and digests."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from llmctl.runtime.host.files import expand_path, replacing

MARKER = ".llmctl"
"""The file in every folder that llmctl wrote. See marker.py."""
KINDS = ("checkpoint", "engine")
"""What the cache holds. The entries of each kind are in a folder named by its plural."""
DIGEST = "[0-9a-f]{20}"
"""Matches what `value_digest` gives."""


def home() -> Path:
    """The cache: the folder of the checkpoints and engines that llmctl has made."""
    if chosen := os.environ.get("LLMCTL_HOME"):
        return expand_path(chosen).absolute()
    return expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmctl"


def is_entry(folder: Path) -> bool:
    """Whether the cache has named this folder. A user's own may lie under LLMCTL_HOME too."""
    parents = [os.path.realpath(home() / f"{kind}s") for kind in KINDS]
    return bool(re.fullmatch(f".*-{DIGEST}", folder.name)) and os.path.realpath(folder.parent) in parents


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def remember(path: Path, text: str) -> bool:
    """Write a small file that llmctl can do without. False if that was not possible."""
    try:
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")
    except OSError:
        return False
    return True
