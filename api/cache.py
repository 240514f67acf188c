"""The checkpoints and engines under `LLMCTL_HOME`: naming, locking, listing and removing them."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmctl.api import last_build
from llmctl.recipes.errors import InputError
from llmctl.runtime.host import staging, store
from llmctl.runtime.host.store import DIGEST, KINDS

logger = logging.getLogger(__name__)

SIDE_FILES = {
    "digests": DIGEST,
    "tokenizers": rf"{DIGEST}(-\d+)?\.json",
    "tensorrt": DIGEST,
    "tuning": rf"{DIGEST}\.json",
    "logs": rf"build-{DIGEST}\.log",
    "locks": rf"(checkpoint|engine)s-.*-{DIGEST}",
    last_build.FOLDER: rf"{DIGEST}\.json",
}
"""The cache's other folders, each with the names that llmctl gives there. Any other file is a user's."""
PARTIAL = r"\.llmctl-\w+\.partial"
"""A file whose writer was killed."""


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
    if store.is_entry(folder):
        with contextlib.suppress(OSError):
            os.utime(folder)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Hold an entry's lock, so that a second process waits for the result and does not repeat the work."""
    with _changing():
        lock = _lock(folder)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another process that is writing %s", folder)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def entries() -> list[Entry]:
    """The most recently used first."""
    found = []
    for kind in KINDS:
        for folder in filter(store.is_entry, _listing(f"{kind}s")):
            with contextlib.suppress(FileNotFoundError):
                found.append(Entry(kind, folder, size_of(folder), folder.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def side_files() -> list[Path]:
    """All that llmctl keeps besides the entries: TensorRT's kernels, logs, locks and notes that save time.

    The note of a working folder's last build is not among them while that folder exists. Without it, a bare
    `bench` there would measure the default recipe as if nothing had been built.
    """
    return [
        path
        for name, pattern in SIDE_FILES.items()
        for path in _listing(name)
        if re.fullmatch(PARTIAL, path.name)
        or (re.fullmatch(pattern, path.name) and (name != last_build.FOLDER or last_build.is_obsolete(path)))
    ]


def size_of(path: Path) -> int:
    size = 0
    for file in (path, *path.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            size += file.stat().st_size if file.is_file() else 0
    return size


def remove(entry: Entry) -> bool:
    """False if another process is writing the entry."""
    with _changing():
        try:
            with _lock(entry.folder).acquire(timeout=0):
                staging.remove_folder(entry.folder)
        except Timeout:
            return False
    return True


def remove_abandoned() -> None:
    """Remove what killed builds left."""
    for kind in KINDS:
        staging.remove_abandoned(store.home() / f"{kind}s")


def remove_side_files() -> None:
    with _changing():
        for path in side_files():
            if path.parent.name == "locks":
                with (
                    contextlib.suppress(Timeout),
                    FileLock(path, timeout=0),
                ):  # A running build keeps its own.
                    path.unlink(missing_ok=True)
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _listing(name: str) -> list[Path]:
    try:
        return sorted((store.home() / name).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"the cache {store.home()} can't be read: {error.strerror}") from error


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise staging.unwritable_cache(error.strerror) from error


def _lock(folder: Path) -> FileLock:
    locks = store.home() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / f"{folder.parent.name}-{folder.name}")
