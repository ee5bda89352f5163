"""Writing a table's rows again, with more columns."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from dunnock.tools.rows.table import Format, Row, Table, as_data, as_text

_FORMULA = re.compile(r"\s*[-=+@\uff0b\uff0d\uff1d\uff20]\s*\S")  # and their full-width forms
_NUMBER = re.compile(r"\s*[-+][.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?\s*")
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # to one reader or another
_ONE_LINE = {ord(each): json.dumps(each)[1:-1] for each in _LINE_BREAKS}


@dataclass(frozen=True)
class Added:
    """Columns to add. `read` gives JSON's types for each row, and may be called again."""

    columns: tuple[str, ...]
    read: Callable[[], Iterator[Mapping[str, object]]]
    texts: frozenset[str]
    """Those that hold text, even if every value is null."""


def write_rows(file: BinaryIO, form: Format, table: Table, added: Added) -> None:
    """A text file has room only for the first added column."""
    if form is Format.PARQUET:
        from dunnock.tools.rows.parquet_writing import write_parquet

        write_parquet(file, table, added)
        return
    lines: Iterator[str]
    if form is Format.TEXT:
        lines = (
            as_text(more[added.columns[0]]).translate(_ONE_LINE) + "\n" for more in added.read()
        )
    elif form is Format.JSONL:
        lines = (_json_line(row, more) for row, more in zip(table, added.read(), strict=True))
    else:
        lines = _delimited_lines("\t" if form is Format.TSV else ",", table, added)
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    file.writelines(line.encode(errors="backslashreplace") for line in lines)


def _json_line(row: Row, more: Mapping[str, object]) -> str:
    own = row.source or json.dumps(as_data(dict(row.values)), ensure_ascii=False)
    start = own[:-1].rstrip() + (", " if row.values else "")
    return (start + json.dumps(more, ensure_ascii=False)[1:]).translate(_ONE_LINE) + "\n"


def _delimited_lines(delimiter: str, table: Table, added: Added) -> Iterator[str]:
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)

    def line(cells: list[object]) -> str:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow([_inert(as_text(cell)) for cell in cells])
        return buffer.getvalue()

    yield line([*table.columns, *added.columns])
    for row, more in zip(table, added.read(), strict=True):
        yield line([*map(row.values.get, table.columns), *map(more.get, added.columns)])


def _inert(cell: str) -> str:
    """A spreadsheet takes whatever follows an apostrophe for text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
