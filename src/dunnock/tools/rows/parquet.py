"""Reading Parquet, a few rows at a time."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dunnock.errors import DunnockError, shown
from dunnock.files import opened
from dunnock.tools.rows.table import Format, Row, Table

ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 16  # with none, a row group's whole column is read at once
_UNREADABLE = object()
_BEYOND_PYTHON = ValueError, OverflowError, KeyError  # the last is for a time zone


@contextlib.contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    with opened(path) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DunnockError(
                f"{path} cannot be read as Parquet: {shown(str(error), 200)}. Save it again."
            ) from None


def schema_of(path: Path) -> Any:
    with _parquet_file(path) as file:
        return file.schema_arrow


def batches_of(path: Path) -> Iterator[Any]:
    with _parquet_file(path) as file:
        for group in range(file.num_row_groups):
            yield from file.iter_batches(ROWS_AT_ONCE, [group], use_threads=False)


def read_parquet(path: Path) -> Table:
    with _parquet_file(path) as file:
        columns, count = tuple(file.schema_arrow.names), file.metadata.num_rows
    for name, times in Counter(columns).items():
        if times > 1:
            raise DunnockError(f"{path} has two columns named {shown(name)}. Rename one.")

    def read() -> Iterator[Row]:
        rows = (
            cells
            for batch in batches_of(path)
            for cells in zip(*map(_values, batch.columns), strict=True)
        )
        for number, cells in enumerate(rows, 1):
            pairs = zip(columns, cells, strict=True)
            values = {name: cell for name, cell in pairs if cell is not _UNREADABLE}
            lost = next((name for name in columns if name not in values), None)
            causes = "is damaged, is not UTF-8, or is in a time zone that this machine lacks"
            yield Row(number, values, None if lost is None else f"Its {shown(lost)} {causes}.")

    return Table(path, Format.PARQUET, columns, count, read)


def _values(column: Any) -> list[object]:
    try:
        return list(column.to_pylist())
    except _BEYOND_PYTHON:
        return [_value(cell) for cell in column]


def _value(cell: Any) -> object:
    """Python's times have no nanoseconds and no year past 9999, but Arrow can spell them."""
    with contextlib.suppress(*_BEYOND_PYTHON):
        return cell.as_py()
    with contextlib.suppress(ValueError, pa.ArrowException):
        return cell.cast(pa.string()).as_py()
    return _UNREADABLE
