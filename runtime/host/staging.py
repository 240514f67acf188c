"""Writing a folder whole or not at all, and never over anything of the user's."""

import contextlib
import ctypes
import errno
import glob
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host import store
from llmctl.runtime.host.digests import remembered_digests
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.host.marker import Changes, find_changes, write_marker

logger = logging.getLogger(__name__)

NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
NO_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS)
NEARLY_FULL_BYTES = 2**16


def check_replaceable(target: Path, carried: Collection[str] = ()) -> list[str]:
    """Refuse a target in which anything was added or edited. Returns its weight files that were altered.

    `carried` are the files whose edits the caller takes over into the new folder.
    """
    try:
        target.stat()
    except FileNotFoundError:
        return []
    except OSError as error:  # Such as a file among its parents, or a loop of links.
        raise _unwritable(target, error.strerror) from None
    if store.is_entry(target):
        return []
    if not target.is_dir():
        raise InputError(f"{target} is a file; name a new folder for the output")
    if os.path.ismount(target):
        raise InputError(f"{target} is a mount point, which can't be replaced; name a folder inside it")
    changes = _settled_changes(target)
    edited = [name for name in changes.edited if name not in carried]
    for names, which in ((changes.added, "that llmctl did not write"), (edited, "that were edited")):
        if names:
            raise InputError(
                f"{target} holds files {which} ({_some(names)}), so it is left as it is; "
                "move them out of it, or name a new or empty folder"
            )
    return [
        name for name in changes.damaged if name.endswith(".safetensors") and not name.startswith("plans/")
    ]


def _settled_changes(target: Path) -> Changes:
    """Looks again if a racing writer swapped the folder meanwhile, which would look like an edit."""
    while True:
        before = target.stat()
        try:
            changes = find_changes(target)
        except OSError as error:
            if _identity(target.stat()) == _identity(before):
                raise InputError(f"{target} can't be read: {error}; name another folder") from error
        else:
            if _identity(target.stat()) == _identity(before):
                return changes


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_ctime_ns


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


@contextlib.contextmanager
def staged_folder(target: Path, carried: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block ends without an error.

    Until then an earlier `target` stays whole. Of two racing writers, the last to finish wins.
    """
    target = Path(os.path.realpath(expand_path(target)))
    check_replaceable(target, carried)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(target.parent, target.name)
        work = Path(tempfile.mkdtemp(prefix=f".{target.name}.staging-", dir=target.parent))
    except OSError as error:
        raise _unwritable(target, error.strerror) from error
    try:
        with FileLock(work / "lock"):
            staged = work / "new"
            staged.mkdir()
            yield staged
            names = write_marker(staged)
            _move_into_place(staged, target, carried)
    except InputError:
        raise
    except Exception as error:
        if cause := _lack_of_room(error, work):
            raise _unwritable(target, cause) from error
        if not isinstance(error, OSError):
            raise
        error_type = InputError if error.errno in NO_ACCESS else LlmctlError
        raise error_type(f"{target} was not written, and is as it was before: {error}") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)
    with contextlib.suppress(
        OSError
    ):  # Notes the digests just computed, so that its first use reads nothing.
        remembered_digests([target / name for name in names])


def _lack_of_room(error: Exception, work: Path) -> str | None:
    """safetensors, torch and the compiler's process report a full disk only in their words, or not at all."""
    for reason in NO_ROOM:
        if reason in str(error):
            return reason
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(work)
        if usage.free < NEARLY_FULL_BYTES < usage.total:
            return os.strerror(errno.ENOSPC)
    return None


def _unwritable(target: Path, cause: str | None) -> InputError:
    if store.is_entry(target):
        return unwritable_cache(cause)
    remedy = "free some space, or name" if cause in NO_ROOM else "name"
    return InputError(f"{target} can't be written: {cause}; {remedy} another folder")


def unwritable_cache(cause: str | None) -> InputError:
    remedy = "run `llmctl cache prune`, or set" if cause in NO_ROOM else "set"
    return InputError(
        f"the cache {store.home()} can't be written: {cause}; {remedy} LLMCTL_HOME to another folder"
    )


@contextlib.contextmanager
def staged_copy(
    source: Path, names: Iterable[str], target: Path, carried: Collection[str] = ()
) -> Iterator[Path]:
    """As `staged_folder`, but the folder starts with a copy of these files of `source`."""
    if source.resolve() in Path(os.path.realpath(target)).parents:
        raise InputError(f"{target} is inside {source}, which it would be a copy of; name another folder")
    with staged_folder(target, carried) as staged:
        for name in names:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, staged / name)
        yield staged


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


def _move_into_place(staged: Path, target: Path, carried: Collection[str]) -> None:
    try:
        staged.rename(target)
    except OSError:
        if not target.exists():
            raise
        _set_aside(target, check_replaceable(target, carried))
        if not _exchange(staged, target):
            earlier = target.rename(staged.with_name("old"))
            try:
                staged.rename(target)
            except BaseException:
                earlier.rename(target)
                raise


def _set_aside(target: Path, weights: list[str]) -> None:
    """Weights that differ are most likely damaged, but someone may have saved their own over them."""
    if not weights:
        return
    kept = Path(tempfile.mkdtemp(prefix=f"{target.name}.altered-", dir=target.parent))
    for name in weights:
        (target / name).rename(kept / Path(name).name)
    logger.warning(
        "%s in %s had been altered; the altered weights are now in %s, to delete if they were only damaged",
        _some(weights),
        target,
        kept,
    )


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    return bool(renameat2 and renameat2(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0)
