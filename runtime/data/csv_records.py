"""Records out of CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.lines import Lines
from llmctl.runtime.data.record import MAX_CHARACTERS, Record, too_large

MAX_COLUMNS = 2**16


def read_table(path: Path, lines: Lines, *, prefer_tabs: bool) -> Iterator[Record]:
    """The rows under the header. The delimiter is the one that the header holds most often."""
    delimiter = None
    for first in lines:
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', first, re.IGNORECASE):  # Excel's
            delimiter = hint[1]
        elif first.strip(" ,;\t\n") and not first.startswith("# "):
            break
        lines.start_record()
    else:
        return
    unquoted = re.sub('"[^"]*"', "", first)
    delimiter = delimiter or max("\t,;|" if prefer_tabs else ",;\t|", key=unquoted.count)
    if unquoted.count(delimiter) > MAX_COLUMNS:
        raise too_large(f"{path}:{lines.number}", f"{MAX_COLUMNS:,} columns")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
    spaced = f"{delimiter} " in unquoted
    rows = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    where = f"{path}:{lines.number}"
    try:
        header = next(rows)
        Record.of(where, ((name, None) for name in header if name.strip()))  # Refuses a repeated name.
        while len(header) > 1 and not header[-1].strip():  # A title's row ends in empty cells.
            header.pop()
        where = lines.start_record()
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{where}: {len(row)} cells, but the header has {len(header)}; the first row must name "
                    f"the columns, and text that holds {delimiter!r} needs double quotes"
                )
            cells = (pair for pair in zip(header, row, strict=False) if pair[0].strip())
            record = Record.of(where, cells, is_row=True)
            if record.fields and row != header:
                yield record
            where = lines.start_record()
    except csv.Error as error:
        raise InputError(f"{where}: not valid CSV ({error}); check this row's double quotes") from None
