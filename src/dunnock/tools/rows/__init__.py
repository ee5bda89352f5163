"""Files of rows: text lines, JSON Lines, CSV, TSV and Parquet. None is ever held whole."""

from dunnock.tools.rows.reading import read_rows
from dunnock.tools.rows.table import (
    Format,
    Row,
    Table,
    as_data,
    as_text,
    find_column,
    folded,
    format_of,
    has_columns,
)
from dunnock.tools.rows.writing import Added, write_rows

__all__ = [
    "Added",
    "Format",
    "Row",
    "Table",
    "as_data",
    "as_text",
    "find_column",
    "folded",
    "format_of",
    "has_columns",
    "read_rows",
    "write_rows",
]
