"""Texts to calibrate and measure on: from a file, a folder, or a data set streamed from the hub."""

import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.hub_sets import HubSet, stream
from llmctl.runtime.data.layouts import has_empty_text, text_of
from llmctl.runtime.data.record import Record, parse_all
from llmctl.runtime.data.records import read_records

_DATA_FILE = re.compile(r"\.(txt|text|md|jsonl?|ndjson|[ct]sv|parquet|arrow|gz|xlsx?)$", re.IGNORECASE)


def local_path(source: str | Path) -> Path | None:
    """The file or folder that `source` names, whether or not it exists. None if it names a hub set."""
    path = Path(os.path.expanduser(source))
    is_path = isinstance(source, Path) or os.path.exists(path) or _DATA_FILE.search(source)
    return path if is_path or not HubSet.parse(str(source)) else None


def read_source(source: str | Path, split: str = "train") -> Iterator[Record]:
    """The records of a file, a folder, or a hub set written `NAME[:SUBSET[:SPLIT]]`.

    `split` is used if the source names none. If a folder or a hub set lacks it, another one is read.
    """
    if path := local_path(source):
        return read_records(path, split)
    hub_set = HubSet.parse(str(source))
    assert hub_set
    return stream(hub_set, split)


def read_texts(source: str | Path, split: str = "train") -> Iterator[str]:
    """The texts of a source, lazily. Raises `HubUnreachableError` within seconds if the hub is down."""
    return map(text_of, records_with_text(source, split))


def records_with_text(source: str | Path, split: str = "train") -> Generator[Record, None, None]:
    """A source's records, without those whose text is empty."""
    found = False
    for record in itertools.filterfalse(has_empty_text, read_source(source, split)):
        found = True
        yield record
    if not found:
        raise InputError(f"{source} holds no text")


def check_local(source: str, parse: Callable[[Record], object], count: int | None) -> None:
    """Report all that is wrong in the first records of a local workload, before any heavy work starts."""
    _check(source, (record for record in read_source(source, "test") if record.fields), parse, count)


def check_calibration_texts(source: str, count: int) -> None:
    """The same for the texts to calibrate on."""
    _check(source, records_with_text(source, "train"), text_of, count)


def _check(
    source: str, records: Iterator[Record], parse: Callable[[Record], object], count: int | None
) -> None:
    path = local_path(source)
    if path and (
        os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)
    ):  # No pipe is used up.
        for _ in parse_all(itertools.islice(records, count), parse):
            pass
