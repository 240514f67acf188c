"""Data sets streamed from the Hugging Face hub."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.data.arrow_records import BATCH_ROWS
from llmctl.runtime.data.record import Record
from llmctl.runtime.data.splits import choose_split
from llmctl.runtime.host.deadline import within

HUB_TIMEOUT_SECONDS = 4.0
KNOWN = {"cnn_dailymail": "abisee/cnn_dailymail:3.0.0", "abisee/cnn_dailymail": "abisee/cnn_dailymail:3.0.0"}
_BUFFER_BYTES = 2**22
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]*)(?::(\w+))?)?")


class HubUnreachableError(LlmctlError):
    """The data set hub does not answer, or does not serve data sets from here."""


@dataclass(frozen=True)
class HubSet:
    name: str
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, text: str) -> "HubSet | None":
        """From `NAME[:SUBSET[:SPLIT]]`. None if the text has another form."""
        if not (match := _NAME.fullmatch(text)):
            return None
        name, _, subset = KNOWN.get(match[1].lower(), match[1]).partition(":")
        return cls(name, match[2] or subset or None, match[3])


def stream(wanted: HubSet, default_split: str) -> Iterator[Record]:
    _probe(wanted.name)
    import datasets

    try:
        builder = datasets.load_dataset_builder(wanted.name, wanted.subset)
        files = builder.config.data_files
        is_parquet = builder.name == "parquet" and not (builder.config.columns or builder.config.filters)
        is_parquet = is_parquet and all(url.startswith("hf://") for urls in files.values() for url in urls)
        splits = files if is_parquet else builder.as_streaming_dataset()
        names = list(map(str, splits))
        if wanted.split and wanted.split not in names:
            raise ValueError(f"there is no split {wanted.split!r}, only {', '.join(names)}")
        split = wanted.split or choose_split(wanted.name, names, default_split)
        for number, row in enumerate(_parquet_rows(files[split]) if is_parquet else splits[split], start=1):
            yield Record.of(f"{wanted.name}, {split} row {number}", row.items())
    except InputError:
        raise
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise InputError(
            f"the data set {wanted.name} (NAME[:SUBSET[:SPLIT]]) can't be read: {error}"
        ) from error
    except Exception as error:  # The hub's client lets the errors of whichever HTTP library it uses through.
        raise _unreachable(wanted.name, error) from error


def _parquet_rows(urls: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Read on this thread alone.

    `datasets` has Arrow's own threads read ahead through a Python file. They outlive a stream that is left
    early, and one that asks for the GIL while the interpreter ends aborts the process.
    """
    import pyarrow.parquet
    from huggingface_hub import HfFileSystem

    for url in urls:
        with (
            HfFileSystem().open(url, "rb") as raw,
            pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file,
        ):
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                yield from batch.to_pylist()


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
        if name.lower() in KNOWN:  # It exists, so this is a mirror that holds no data sets.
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
