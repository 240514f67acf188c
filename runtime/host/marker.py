"""The record of what llmctl wrote into a folder, and how the folder has come to differ from it.

The marker file holds `{"sha256": {path: digest}}`. In older folders it holds only the top-level names.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.digests import hash_files, remembered_digests
from llmctl.runtime.host.files import read_json
from llmctl.runtime.host.store import MARKER

LITTER = (".DS_Store", "Thumbs.db", "__pycache__")
"""What file managers and Python leave behind by themselves."""
BINARY = (".safetensors", ".plan")


@dataclass
class Changes:
    """Paths relative to the folder."""

    added: list[str] = field(default_factory=list)
    """Files, links and empty folders that llmctl did not write."""
    edited: list[str] = field(default_factory=list)
    """Text files that now hold other text."""
    damaged: list[str] = field(default_factory=list)
    """Binary files that differ, and text files that hold only zeros or nothing."""
    missing: list[str] = field(default_factory=list)


def write_marker(folder: Path) -> list[str]:
    """Record all that the folder holds as llmctl's. Returns the paths."""
    names = [name for name in contents(folder) if (folder / name).is_file()]
    digests = dict(zip(names, hash_files([folder / name for name in names]), strict=True))
    (folder / MARKER).write_text(json.dumps({"sha256": digests}, indent=2) + "\n", encoding="utf-8")
    return names


def contents(folder: Path, prefix: str = "") -> Iterator[str]:
    """The files, links and empty folders at any depth, in order. No link is followed."""
    for entry in sorted(os.scandir(folder / prefix), key=lambda entry: entry.name):
        name = prefix + entry.name
        if name == MARKER or entry.name in LITTER:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from list(contents(folder, f"{name}/")) or [name]
        else:
            yield name


def find_changes(folder: Path, under: str = "") -> Changes:
    """How the paths that start with `under` differ from the marker. With no marker, all were added."""
    written = {name: digest for name, digest in _written(folder).items() if name.startswith(under)}
    parents = {str(parent) for name in written for parent in PurePosixPath(name).parents}
    changes, ours = Changes(), []
    for name in contents(folder):
        path = folder / name
        if name in written and path.is_file() and not path.is_symlink():
            ours.append(name)
        elif name.startswith(under) and (name not in parents or path.is_symlink() or not path.is_dir()):
            changes.added.append(name)
    changes.missing = sorted(written.keys() - set(ours))
    compared = [name for name in ours if written[name] is not None]
    for name, digest in zip(compared, remembered_digests([folder / name for name in compared]), strict=True):
        if digest != written[name]:
            damaged = name.endswith(BINARY) or not (folder / name).read_bytes().strip(b"\0")
            (changes.damaged if damaged else changes.edited).append(name)
    return changes


def has_digests(folder: Path) -> bool:
    """Whether the folder has a marker of the kind that tells a changed file for certain."""
    return (folder / MARKER).is_file() and (folder / MARKER).read_bytes().startswith(b"{")


def _written(folder: Path) -> dict[str, str | None]:
    """The digest of each file that llmctl wrote, or None for a file that is taken to be unchanged."""
    marker = folder / MARKER
    if not marker.is_file():
        return {}
    if has_digests(folder):
        return {name: str(digest) for name, digest in _section(marker, "sha256").items()}
    names = marker.read_text(encoding="utf-8", errors="replace").splitlines()
    if "manifest.json" in names:  # An older engine, whose manifest has the digests.
        files = _section(folder / "manifest.json", "files")
        listed = {name: entry.get("sha256", "") for name, entry in files.items() if isinstance(entry, dict)}
        return {"manifest.json": None, **listed}
    # An older checkpoint. Its marker was written last, so a newer file has changed: it matches no digest.
    last = marker.stat().st_mtime_ns
    newer = {
        entry.name for entry in os.scandir(folder) if entry.stat(follow_symlinks=False).st_mtime_ns > last
    }
    return {name: "" if name in newer else None for name in names}


def _section(file: Path, key: str) -> dict:
    """Empty if it can't be read, so that nothing is taken for llmctl's."""
    try:
        section = read_json(file).get(key)
    except InputError:
        return {}
    return section if isinstance(section, dict) else {}
