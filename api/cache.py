"""The checkpoints and engines under `LLMCTL_HOME`: naming, locking, listing and removing them."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmctl.recipes.errors import InputError
from llmctl.runtime.host import store

logger = logging.getLogger(__name__)

KINDS = ("checkpoint", "engine")
NOTES = ("digests", "tokenizers")
"""Folders of small files that only save time."""


@dataclass(frozen=True)
class Entry:
    kind: str
    folder: Path
    size: int
    last_used: float


def folder_for(kind: str, model: str, key: Any) -> Path:
    label = re.sub(r"[^\w.-]+", "-", Path(model).name).strip(".-")[:48]
    return store.home() / f"{kind}s" / f"{label}-{store.value_digest(key)}"


def mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Hold an entry's lock, so that a second process waits for the result and does not repeat the work."""
    try:
        lock = _lock(folder)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another process that is writing %s", folder)
            lock.acquire()
    except OSError as error:
        raise InputError(
            f"the cache {store.home()} can't be written: {error.strerror}; set LLMCTL_HOME to another folder"
        ) from error
    try:
        yield
    finally:
        lock.release()


def entries() -> list[Entry]:
    """The most recently used first."""
    found = []
    for kind in KINDS:
        for marker in (store.home() / f"{kind}s").glob(f"*/{store.MARKER}"):
            with contextlib.suppress(FileNotFoundError):
                size = sum(file.stat().st_size for file in marker.parent.rglob("*") if file.is_file())
                found.append(Entry(kind, marker.parent, size, marker.parent.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def remove(entry: Entry) -> bool:
    """False if another process is writing the entry."""
    try:
        with _lock(entry.folder).acquire(timeout=0):
            store.remove_folder(entry.folder)
    except Timeout:
        return False
    return True


def remove_leftovers(*, notes: bool) -> None:
    """Remove what killed builds left, and optionally the small files that only save time."""
    for kind in KINDS:
        store.remove_abandoned(store.home() / f"{kind}s")
    for name in NOTES if notes else ():
        for file in (store.home() / name).glob("*"):
            if re.fullmatch(r"[0-9a-f]{20}", file.stem):
                file.unlink(missing_ok=True)


def _lock(folder: Path) -> FileLock:
    locks = store.home() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / f"{folder.parent.name}-{folder.name}")
