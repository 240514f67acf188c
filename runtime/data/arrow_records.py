"""Records out of Parquet files, and out of the Arrow files that `save_to_disk` writes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.record import MAX_CHARACTERS, Record, too_large

BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _records(path, _parquet_batches(path, file))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from None


def read_arrow(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.ipc

    try:
        with pyarrow.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                yield from _records(path, map(reader.get_batch, range(reader.num_record_batches)))
            else:
                yield from _records(path, pyarrow.ipc.open_stream(file))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Arrow file ({error})") from None


def _without_nulls(value: Any) -> Any:
    """A column's objects all have the same keys, so those that one of them lacked come back as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value


def _parquet_batches(path: Path, file: Any) -> Iterator[Any]:
    """A group of rows is judged by its stated size, before it is unpacked."""
    first_row = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        row_bytes = group.total_byte_size // max(1, group.num_rows)
        if row_bytes > MAX_CHARACTERS:
            raise too_large(f"{path}, from row {first_row}", f"{MAX_CHARACTERS:,} bytes")
        yield from file.iter_batches(min(BATCH_ROWS, MAX_CHARACTERS // max(1, row_bytes)), [index])
        first_row += group.num_rows


def _records(path: Path, batches: Iterable[Any]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        start = 0
        while start < batch.num_rows:
            rows = batch.slice(start, BATCH_ROWS)
            if rows.nbytes > MAX_CHARACTERS and (rows := batch.slice(start, 1)).nbytes > MAX_CHARACTERS:
                raise too_large(f"{path}, row {number + 1}", f"{MAX_CHARACTERS:,} bytes")
            start += rows.num_rows
            for row in rows.to_pylist():
                number += 1
                record = Record.of(f"{path}, row {number}", ((key, _without_nulls(row[key])) for key in row))
                if record.fields:
                    yield record
