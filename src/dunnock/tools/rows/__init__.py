"""Files of rows: text lines, JSON Lines, CSV, TSV and Parquet. None is ever held whole."""

from dunnock.tools.rows.reading import read_rows
from dunnock.tools.rows.table import Format, Row, Table, as_text, find_column, format_of

__all__ = ["Format", "Row", "Table", "as_text", "find_column", "format_of", "read_rows"]
