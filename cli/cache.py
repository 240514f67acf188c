"""`llmctl cache`."""

import json
import logging
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli import options
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.terminal import printable

logger = logging.getLogger(__name__)

HELP = "List and prune the cached checkpoints and engines."
DEFAULT_DAYS = 30


def list_entries(as_json: options.JsonOption = False) -> None:
    """List what is cached, the most recently used first."""
    from rich.filesize import decimal

    from llmctl.api import cache
    from llmctl.runtime.host.store import home

    entries = cache.entries()
    rows = [
        {
            "kind": entry.kind,
            "name": entry.folder.name,
            "path": str(entry.folder),
            "bytes": entry.size,
            "last_used": datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="minutes"),
        }
        for entry in entries
    ]
    if as_json:
        print(json.dumps(rows))
        return
    for entry, row in zip(entries, rows, strict=True):
        print(
            f"{entry.kind:10}  {decimal(entry.size):>9}  {row['last_used']}  {printable(entry.folder.name)}"
        )
    logger.info("%s in %s", decimal(sum(entry.size for entry in entries)), home())


def prune(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Entries to remove, however new.")
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option("--older-than", metavar="DAYS", min=0, help=f"Unused so long. Default: {DEFAULT_DAYS}."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove every entry, and the kernels and logs.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would be removed.")] = False,
) -> None:
    """Remove cached entries. Folders written with --output, and downloaded models, are never touched."""
    from rich.filesize import decimal

    from llmctl.api import cache

    if sum((bool(names), older_than is not None, everything)) > 1:
        raise InputError("give only one of names, --older-than and --all")
    chosen = cache.entries()
    if names:
        wanted = {Path(name).name for name in names}
        chosen = [entry for entry in chosen if entry.folder.name in wanted]
        if unknown := wanted - {entry.folder.name for entry in chosen}:
            raise InputError(f"{', '.join(sorted(unknown))}: not in the cache; see `llmctl cache list`")
    elif not everything:
        cutoff = time.time() - 86400 * (DEFAULT_DAYS if older_than is None else older_than)
        chosen = [entry for entry in chosen if entry.last_used < cutoff]
    freed = 0
    for entry in chosen:
        if dry_run or cache.remove(entry):
            freed += entry.size
            print(printable(str(entry.folder)))
        else:
            logger.warning("%s is being written, and is kept", entry.folder)
    if everything and (size := sum(map(cache.size_of, cache.side_files()))):
        freed += size
        logger.info("Kernels, logs and notes: %s", decimal(size))
    if not dry_run:
        cache.remove_abandoned()
        if everything:
            cache.remove_side_files()
    logger.info("%s %s", "Would free" if dry_run else "Freed", decimal(freed))


COMMANDS = {"list": list_entries, "prune": prune}
