"""Texts to calibrate and measure on: from a file, a folder, or a data set streamed from the hub."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.data.records import Record, parse_all, read_records
from llmctl.runtime.host.deadline import within

TEXT_FIELDS = ("text", "article", "prompt", "content", "document", "sentence", "input", "question")
HUB_TIMEOUT_SECONDS = 4.0

_KNOWN = {"cnn_dailymail": "abisee/cnn_dailymail:3.0.0", "abisee/cnn_dailymail": "abisee/cnn_dailymail:3.0.0"}
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]*)(?::(\w+))?)?")
_DATA_FILE = re.compile(r"\.(txt|text|md|jsonl?|ndjson|[ct]sv|parquet|gz|xlsx?)$", re.IGNORECASE)


class HubUnreachableError(LlmctlError):
    """The data set hub does not answer, or does not serve data sets from here."""


@dataclass(frozen=True)
class _HubSet:
    name: str
    subset: str | None
    split: str | None


def local_path(source: str | Path) -> Path | None:
    """The file or folder that `source` names, whether or not it exists. None if it names a hub set."""
    path = Path(source).expanduser()
    is_path = isinstance(source, Path) or path.exists() or _DATA_FILE.search(source)
    return path if is_path or not _HUB_NAME.fullmatch(str(source)) else None


def read_source(source: str | Path, split: str = "train") -> Iterator[Record]:
    """The records of a file, a folder, or a hub set written `NAME[:SUBSET[:SPLIT]]`.

    `split` is used if the source names none. If a hub set lacks it, another of its splits is read.
    """
    if path := local_path(source):
        return read_records(path)
    match = _HUB_NAME.fullmatch(str(source))
    assert match
    name, _, subset = _KNOWN.get(match[1].lower(), match[1]).partition(":")
    return _stream(_HubSet(name, match[2] or subset or None, match[3]), split)


def read_texts(source: str | Path, split: str = "train") -> Iterator[str]:
    """The texts of a source, lazily. Raises `HubUnreachableError` within seconds if the hub is down."""
    return map(text_of, records_with_text(source, split))


def records_with_text(source: str | Path, split: str = "train") -> Iterator[Record]:
    """A source's records, without those whose text is empty."""
    found = False
    for record in read_source(source, split):
        if record.find(*TEXT_FIELDS) or (record.fields and record.blank.isdisjoint(TEXT_FIELDS)):
            found = True
            yield record
    if not found:
        raise InputError(f"{source} holds no text")


def check_local(source: str, parse: Callable[[Record], object], count: int | None) -> None:
    """Report all that is wrong in a file's or folder's first records, before any heavy work starts."""
    path = local_path(source)
    if path and not (path.is_fifo() or path.is_char_device()):  # A pipe can be read only once.
        records = (record for record in read_records(path) if record.fields)
        for _ in parse_all(itertools.islice(records, count), parse):
            pass


def text_of(record: Record) -> str:
    """A record's main text: a field with a usual name, a conversation, or its only string."""
    if record.find(*TEXT_FIELDS):
        return record.text(*TEXT_FIELDS)
    if turns := turns_of(record):
        return "\n\n".join(text for _, text in turns)
    strings = [name for name, value in record.fields.items() if isinstance(value, str)]
    names = [name for name in (*strings, *record.blank) if name.rpartition("_")[2] != "id"]
    # A longer name is probably the first text of a table that has no header.
    only = len(names) == 1 and re.fullmatch("[a-z]+(_[a-z]+)?", names[0])
    return record.text(*(names if only else TEXT_FIELDS))


def turns_of(record: Record) -> list[tuple[str, str]] | None:
    """The speaker and text of each turn of a ShareGPT or OpenAI conversation. None if it is not one."""
    name = record.find("conversations", "messages")
    if name is None:
        return None
    turns = record.fields[name]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f'{record.where}: {name} must be a list of turns such as {{"from": ..., "value": ...}}'
        )
    return [
        (turn.text("from", "role").lower(), turn.text("value", "content"))
        for turn in (Record.of(record.where, turn.items()) for turn in turns)
        if turn.find("value", "content")
    ]


def _stream(wanted: _HubSet, default_split: str) -> Iterator[Record]:
    _probe(wanted.name)
    import datasets

    try:
        splits = datasets.load_dataset(wanted.name, wanted.subset, streaming=True)
        if wanted.split and wanted.split not in splits:
            raise ValueError(f"there is no split {wanted.split!r}, only {', '.join(splits)}")
        choices = (wanted.split, default_split, "validation", *splits)
        split = next(name for name in choices if name in splits)
        for number, row in enumerate(splits[split], start=1):
            yield Record.of(f"{wanted.name}, {split} row {number}", row.items())
    except InputError:
        raise
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise InputError(
            f"the data set {wanted.name} (NAME[:SUBSET[:SPLIT]]) can't be read: {error}"
        ) from error
    except Exception as error:  # The hub's client lets the errors of whichever HTTP library it uses through.
        raise _unreachable(wanted.name, error) from error


def _probe(name: str) -> None:
    """One quick request, because `datasets` takes seconds to import and then retries for minutes."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        within(HUB_TIMEOUT_SECONDS, partial(HfApi().dataset_info, name, timeout=HUB_TIMEOUT_SECONDS + 1))
    except GatedRepoError:
        raise InputError(
            f"the data set {name} is gated; accept its terms, then run `hf auth login`"
        ) from None
    except RepositoryNotFoundError as error:
        if name.lower() in _KNOWN:  # It exists, so this is a mirror that holds no data sets.
            raise _unreachable(name, error) from error
        raise InputError(
            f"{name} is neither a file, a folder nor a data set on the hub; check the name, "
            "or run `hf auth login` if it is private"
        ) from None
    except Exception as error:
        raise _unreachable(name, error) from error


def _unreachable(name: str, error: Exception) -> HubUnreachableError:
    cause = (str(error).strip() or f"no answer in {HUB_TIMEOUT_SECONDS:g} s").splitlines()[0]
    return HubUnreachableError(f"the data set {name} can't be reached ({cause}); give a local file instead")
