"""`llmctl run --output`: a large file's results as a folder of parts, which a second run completes.

A part appears whole or not at all, under a name that says which rows it has. So no row is lost or doubled,
whoever is killed and however often a part is run.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from llmctl.api import pipeline
from llmctl.api.llm import LLM
from llmctl.api.prompt_run import PromptRun, RunSettings, checked_run
from llmctl.api.prompts import Entry
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.files import read_json, replacing
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.host.progress import progress
from llmctl.runtime.host.store import value_digest
from llmctl.runtime.scheduler.request import RequestOutput

logger = logging.getLogger(__name__)

RECORD, PROMPTS, LOCK = ".llmctl-run", ".llmctl-prompts", ".llmctl-lock"
USUAL_PARTS, FEWEST_ROWS, MOST_ROWS = 64, 32, 2048
"""Small parts share the work evenly and lose little to a kill. Large ones keep the batch full."""
PARTS_AT_ONCE = 2
"""On one engine, so that the next part fills the batch while one ends."""


@dataclass(frozen=True)
class Job:
    """All that an engine needs to run parts, in this process or in another."""

    folder: Path
    settings: RunSettings
    recipe: Recipe
    engine: Engine | None
    as_json: Callable[[Entry, RequestOutput], str]
    """A result's line."""


Part = dict[str, int]
"""Its `first` row, how many `rows`, and their `offset` among the checked prompts."""
RunParts = Callable[[Job, list[Part]], Generator[Part, None, None]]
"""Runs the parts, and yields each that is written."""


class PartRunner:
    def __init__(self, job: Job) -> None:
        opened = job.engine and Engine.open(job.engine.folder)  # This may be another machine.
        self._job, self.llm = job, LLM.from_engine(pipeline.engine_for(job.recipe, opened), job.recipe)

    def __call__(self, part: Part) -> Part:
        folder = self._job.folder
        with (folder / PROMPTS).open("rb") as prompts:
            prompts.seek(part["offset"])
            entries = (Entry(**json.loads(line)) for line in itertools.islice(prompts, part["rows"]))
            run = PromptRun(self.llm, self._job.settings, part["rows"], entries)
            lines = [self._job.as_json(entry, output) + "\n" for entry, output in run.outputs(entries)]
        with replacing(_path(folder, part)) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())  # A machine that loses power must not keep the name without the rows.
        return part


def run_here(job: Job, parts: list[Part]) -> Generator[Part, None, None]:
    runner = PartRunner(job)
    with ThreadPoolExecutor(PARTS_AT_ONCE) as threads, runner.llm:
        yield from threads.map(runner, parts)


def run_batch(file: Path, job: Job, run: RunParts = run_here) -> None:
    """Run the parts that the job's folder lacks. Raises at the end if any prompt was refused."""
    folder = job.folder
    with _own(folder):
        with checked_run((), file, job.settings, job.recipe, job.engine) as (recipe, total, entries):
            job = replace(job, recipe=recipe)
            parts = _plan(job, total, entries)
        if missing := [part for part in parts if not _path(folder, part).exists()]:
            rows = sum(part["rows"] for part in missing)
            if rows < total:
                logger.info("Resuming: %d of %d prompts have been run", total - rows, total)
            with progress("Generating", rows) as advance, contextlib.closing(run(job, missing)) as written:
                for part in written:
                    advance(part["rows"])
    if refused := sum(_count_refused(_path(folder, part)) for part in parts):
        raise InputError(f"{refused} of {total} prompts could not be run; their lines in {folder} say why")


@contextlib.contextmanager
def _own(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / RECORD).exists() and any(
        not each.name.startswith(".llmctl-") for each in folder.iterdir()
    ):
        raise InputError(
            f"{folder} holds other files; give --output a new folder, or that of a run to resume"
        )
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing to {folder}; wait for it to end") from None
    with lock:
        for left_by_a_kill in folder.glob(".llmctl-*.partial"):
            left_by_a_kill.unlink(missing_ok=True)
        try:
            yield
        finally:
            (folder / PROMPTS).unlink(missing_ok=True)


def _plan(job: Job, total: int, entries: Iterable[Entry]) -> list[Part]:
    """Save the prompts where every engine finds them. Refuses a folder that another job has begun."""
    record = read_json(job.folder / RECORD) if any(job.folder.glob("part-*.jsonl")) else {}
    size = record.get("rows_a_part") or min(max(cdiv(total, USUAL_PARTS), FEWEST_ROWS), MOST_ROWS)
    parts, prompts = [], hashlib.sha256()
    with replacing(job.folder / PROMPTS) as partial, partial.open("wb") as file:
        for row, entry in enumerate(entries):
            if row % size == 0:
                parts.append({"first": row, "rows": min(size, total - row), "offset": file.tell()})
            file.write(json.dumps(vars(entry)).encode() + b"\n")
            prompts.update(json.dumps({**vars(entry), "where": None}).encode())
    settings = job.settings
    shapes = {
        "prompts": prompts.hexdigest(),
        "model": job.recipe.model_dump(mode="json", include={"model", "weights", "quantization", "dtype"}),
        "flags": value_digest([repr(sorted(settings.flags.items())), settings.lora, settings.system]),
    }
    if record and (other := [name for name in shapes if record.get(name) != shapes[name]]):
        raise InputError(
            f"{job.folder} holds the results of a run that differs in its {' and '.join(other)}; "
            "repeat that run's command to resume it, or give --output a new folder"
        )
    with replacing(job.folder / RECORD) as partial:
        partial.write_text(json.dumps({**shapes, "rows_a_part": size}))
    return parts


def _path(folder: Path, part: Part) -> Path:
    return folder / f"part-{part['first']:010}.jsonl"


def _count_refused(path: Path) -> int:
    with path.open("rb") as lines:
        return sum(b'"error": ' in line and "error" in json.loads(line) for line in lines)
