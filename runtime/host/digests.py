"""Digests of files, which are read again only after they have changed.

A file counts as unchanged while its inode, size, mtime and ctime are. No program can set the ctime, so a
write that restores the mtime still shows.
"""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmctl.runtime.host import store

logger = logging.getLogger(__name__)

NOTICEABLE_BYTES = 2**30

_hashed: dict[tuple[int, str, str], str] = {}
"""What this process has read, by device, name and stamp. It holds for a folder that is then renamed."""


def hash_files(paths: Sequence[Path], *, reread: bool = False) -> list[str]:
    """Each file's SHA-256. Unless `reread` is set, this process reads an unchanged file only once."""
    statuses = [path.stat() for path in paths]
    keys = [(status.st_dev, path.name, _stamp(status)) for path, status in zip(paths, statuses, strict=True)]
    unread = [n for n, key in enumerate(keys) if reread or key not in _hashed]
    if unread:
        if (size := sum(statuses[n].st_size for n in unread)) > NOTICEABLE_BYTES:
            logger.info("Computing the checksums of %.1f GB", size / 1e9)
        _outlast_tick(max(statuses[n].st_ctime_ns for n in unread))
        with ThreadPoolExecutor() as pool:
            for n, digest in zip(
                unread, pool.map(store.file_digest, (paths[n] for n in unread)), strict=True
            ):
                _hashed[keys[n]] = digest
    return [_hashed[key] for key in keys]


def remembered_digests(paths: Sequence[Path], *, reread: bool = False) -> list[str]:
    """As `hash_files`, with a note for each file in the cache, so that later processes need not read it."""
    stamps = {path: _stamp(path.stat()) for path in paths}
    digests = {} if reread else {path: found for path in paths if (found := _recall(path, stamps[path]))}
    unknown = [path for path in paths if path not in digests]
    for path, digest in zip(unknown, hash_files(unknown, reread=reread), strict=True):
        digests[path] = digest
        store.remember(_note(path), f"{stamps[path]} {digest}")
    return [digests[path] for path in paths]


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _note(path: Path) -> Path:
    return store.home() / "digests" / store.value_digest(os.path.realpath(path))


def _recall(path: Path, stamp: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        noted, digest = _note(path).read_text(encoding="ascii").split()
        if noted == stamp and len(bytes.fromhex(digest)) == 32:
            return digest
    return None


def _outlast_tick(ctime_ns: int) -> None:
    """A file system's clock moves in ticks, and a second write within one tick would leave the same stamp."""
    tick = 0.02 if ctime_ns % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, ctime_ns / 1e9 + tick - time.time())))
