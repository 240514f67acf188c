"""llmctl's own folders: where they are, how one appears whole or not at all, and digests."""

import contextlib
import ctypes
import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from llmctl.recipes.errors import InputError, LlmctlError

MARKER = ".llmctl"
"""In every folder that llmctl wrote: the names that it put there, one a line."""


def home() -> Path:
    """The folder of cached checkpoints and engines."""
    if chosen := os.environ.get("LLMCTL_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmctl"


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def remember(path: Path, text: str) -> None:
    """Write a small file whole, if possible. For what can be worked out again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)


def check_replaceable(target: Path) -> None:
    """Refuse a target that holds anything llmctl did not write."""
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{target} is a file; name a new folder for the output")
    if os.path.ismount(target):
        raise InputError(f"{target} is a mount point, which can't be replaced; name a folder inside it")
    if target.resolve().is_relative_to(home().resolve()) and (target / MARKER).exists():
        return
    marker = target / MARKER
    ours = marker.read_text(encoding="utf-8").splitlines() if marker.is_file() else []
    if foreign := sorted({entry.name for entry in target.iterdir()} - {MARKER, ".DS_Store", *ours}):
        names = ", ".join(foreign[:3]) + (", ..." if len(foreign) > 3 else "")
        raise InputError(
            f"{target} holds files that llmctl did not write ({names}), so it is left as it is; "
            "name a new or empty folder"
        )


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block ends without an error.

    Until then an earlier `target` stays whole. Of two racing writers, the last to finish wins.
    """
    target = target.expanduser().resolve()
    check_replaceable(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(target.parent, target.name)
        work = Path(tempfile.mkdtemp(prefix=f".{target.name}.staging-", dir=target.parent))
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}; name another folder") from error
    try:
        with FileLock(work / "lock"):
            staged = work / "new"
            staged.mkdir()
            yield staged
            (staged / MARKER).unlink(missing_ok=True)
            names = sorted(entry.name for entry in staged.iterdir())
            (staged / MARKER).write_text("\n".join(names) + "\n", encoding="utf-8")
            _move_into_place(staged, target)
    except OSError as error:
        raise LlmctlError(f"{target} was not written, and is as it was before: {error}") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)


def copy_folder(source: Path, target: Path) -> None:
    """Make `target` a copy of one of llmctl's folders."""
    source, target = source.resolve(), target.expanduser().resolve()
    if source == target:
        return
    if target.is_relative_to(source):
        raise InputError(f"{target} is inside {source}, which it would be a copy of; name another folder")
    with staged_folder(target) as staged:
        shutil.copytree(source, staged, dirs_exist_ok=True)


def remove_folder(folder: Path) -> None:
    """Make a folder vanish in one step, then delete what it held."""
    work = Path(tempfile.mkdtemp(prefix=f".{folder.name}.staging-", dir=folder.parent))
    with contextlib.suppress(FileNotFoundError):
        folder.rename(work / "new")
    shutil.rmtree(work, ignore_errors=True)


def remove_abandoned(parent: Path, name: str | None = None) -> None:
    """Remove what killed writers left. A live one took its lock before it made `new`, and holds it."""
    for staged in parent.glob(f".{glob.escape(name) if name else '*'}.staging-*/new"):
        with contextlib.suppress(OSError), FileLock(staged.parent / "lock", timeout=0):
            shutil.rmtree(staged.parent, ignore_errors=True)


def _move_into_place(staged: Path, target: Path) -> None:
    try:
        staged.rename(target)
    except OSError:
        if not target.exists():
            raise
        check_replaceable(target)
        if not _exchange(staged, target):
            earlier = target.rename(staged.with_name("old"))
            try:
                staged.rename(target)
            except BaseException:
                earlier.rename(target)
                raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    return bool(renameat2 and renameat2(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0)
