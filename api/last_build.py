"""The note of what `llmctl build` last made in a working folder, which a bare `bench` measures."""

import json
import logging
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.host import store
from llmctl.runtime.host.files import read_json

logger = logging.getLogger(__name__)

FOLDER = "last-built"
REMEDY = "build again, or say what to use with --engine, --recipe or --model"


class Note(BaseModel):
    engine: str | None = None
    """None until a build has finished."""
    recipe: Recipe | None = None
    """As it was given. A cached engine's manifest may have the run settings of an earlier build."""
    fingerprint: str | None = None
    """Tells the engine from another that has taken its place."""
    unfinished: bool = False
    """Whether a later build has begun, and has failed or still runs."""
    working_folder: str | None = None


def note_start() -> None:
    try:
        note = _read(_path()) or Note()
    except InputError:
        note = Note()
    _write(note.model_copy(update={"unfinished": True}))


def note_result(engine: Engine, recipe: Recipe) -> None:
    if not _write(Note(engine=str(engine.folder), recipe=recipe, fingerprint=_fingerprint(engine))):
        logger.warning(
            "the cache %s can't be written, so a bare `bench` will not find this engine; give it --engine",
            store.home(),
        )


def recall() -> tuple[Recipe, Engine] | None:
    """The engine last built here, with its run settings. None only if no build was ever begun here."""
    if (note := _read(_path())) is None:
        return None
    if note.engine is None or note.recipe is None:
        raise InputError(f"the last build in this folder did not finish; {REMEDY}")
    try:
        engine = Engine.open(Path(note.engine))
    except InputError as error:
        raise InputError(f"the engine last built in this folder can't be used; {REMEDY}\n{error}") from None
    if note.fingerprint not in (None, _fingerprint(engine)):
        raise InputError(f"{engine.folder} is no longer the engine that was built in this folder; {REMEDY}")
    if note.unfinished:
        logger.warning("the last build in this folder did not finish, so this is the engine from before it")
    return engine.with_run_settings(note.recipe), engine


def is_obsolete(path: Path) -> bool:
    """Whether a note's working folder is gone, so that no command can ask for it."""
    try:
        note = _read(path)
    except InputError:
        return False
    return bool(note and note.working_folder and not os.path.isdir(note.working_folder))


def _fingerprint(engine: Engine) -> str:
    built = engine.manifest.recipe
    limits = built.build.model_dump(mode="json", exclude_defaults=True)
    digests = {name: entry.sha256 for name, entry in engine.manifest.files.items()}
    return store.value_digest([digests, limits, built.dtype])


def _read(path: Path) -> Note | None:
    if not os.path.exists(path):
        return None
    try:
        return Note.model_validate(read_json(path))
    except (InputError, ValidationError):
        raise InputError(f"{path}, which names the engine last built here, can't be read; {REMEDY}") from None


def _write(note: Note) -> bool:
    return store.remember(
        _path(), json.dumps({**note.model_dump(mode="json"), "working_folder": os.getcwd()})
    )


def _path() -> Path:
    return store.home() / FOLDER / f"{store.value_digest(os.getcwd())}.json"
