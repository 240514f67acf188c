"""A digest of files' contents, under which what is made of them is cached."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.host import store
from llmctl.runtime.host.digests import remembered_digests

LARGE_FILE_BYTES = 2**24


def fingerprint(files: list[Path]) -> str:
    """A digest of the files' names and contents. An unchanged large file is read only the first time."""
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(_digest, files))
    return store.value_digest(list(zip([file.name for file in files], digests, strict=True)))


def _digest(file: Path) -> str:
    try:
        return _content_digest(file)
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}") from None


def _content_digest(file: Path) -> str:
    real, status = file.resolve(), file.stat()
    if status.st_size < LARGE_FILE_BYTES:
        return store.file_digest(real)
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # The hub's cache names a large file by its SHA-256.
    return remembered_digests([real])[0]
