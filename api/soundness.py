"""Whether a folder that llmctl wrote earlier still holds what was written."""

import logging
import os
from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.manifest import CHECKPOINT
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.marker import Changes, find_changes, has_digests
from llmctl.runtime.host.store import MARKER

logger = logging.getLogger(__name__)


def sound_engine(folder: Path) -> Engine | None:
    try:
        return Engine.open(folder)
    except InputError:
        return None


def is_sound_checkpoint(folder: Path) -> bool:
    """Whether a cached checkpoint is there, exactly as it was written."""
    try:
        if find_changes(folder) != Changes():
            return False
        Checkpoint.open(folder).weight_files()
    except (InputError, OSError):
        return False
    return True


def check_model(folder: Path) -> None:
    """If llmctl wrote this model folder, refuse it if it is damaged, and warn of edits, which are allowed."""
    root, under = folder, ""
    if folder.name == CHECKPOINT and not os.path.exists(folder / MARKER):
        root, under = folder.parent, f"{CHECKPOINT}/"
    try:
        changes = find_changes(root, under) if os.path.isdir(folder) and has_digests(root) else Changes()
    except OSError as error:
        raise InputError(f"{error.filename or folder} can't be read: {error.strerror}") from None
    if changes.damaged:
        raise InputError(
            f"{root / changes.damaged[0]} is altered: its digest is not the one that llmctl recorded; "
            f"copy or make the folder again, or delete {root / MARKER} if you changed the file on purpose"
        )
    for name in changes.edited:
        logger.warning("%s has changed since llmctl wrote it, and is used as it is now", root / name)
