"""What every reader gives: a table of rows, each with its values or its fault."""

import base64
import dataclasses
import datetime
import enum
import json
import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dunnock.errors import DunnockError, listed, shown, suggestion
from dunnock.extras import require_extra


class Format(enum.Enum):
    TEXT = "text"
    JSONL = "JSON Lines"
    CSV = "CSV"
    TSV = "TSV"
    PARQUET = "Parquet"


_EXTENSIONS = {
    **dict.fromkeys(("", ".txt", ".text"), Format.TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSONL),
    ".csv": Format.CSV,
    **dict.fromkeys((".tsv", ".tab"), Format.TSV),
    **dict.fromkeys((".parquet", ".pq"), Format.PARQUET),
}


def has_columns(path: Path) -> bool:
    """By its extension."""
    return _EXTENSIONS.get(path.suffix.lower(), Format.TEXT) is not Format.TEXT


def format_of(path: Path) -> Format:
    """By its extension. It is an error if the library for it is missing."""
    if (found := _EXTENSIONS.get(path.suffix.lower())) is None:
        raise DunnockError(
            f"{path} ends in {shown(path.suffix)}, which is no format of rows that Dunnock knows. "
            "Use .txt, .jsonl, .csv, .tsv or .parquet, not compressed."
        )
    if found is Format.PARQUET:
        require_extra(str(path), "data", "pyarrow")
    return found


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    """The line where it starts, or its place in a Parquet file. Both count from 1."""
    values: Mapping[str, object]
    """By column. JSON may leave some out, and a row with a fault has what could be saved."""
    fault: str | None = None
    """Why it cannot be used, in whole sentences."""
    source: str | None = None
    """A sound line of JSON as it was written, whose numbers may not fit a float."""


@dataclass(frozen=True)
class Table:
    """Iterating reads the file again. Blank rows are left out."""

    path: Path
    format: Format
    columns: tuple[str, ...]
    count: int
    read: Callable[[], Iterator[Row]]

    def __iter__(self) -> Iterator[Row]:
        return self.read()

    def place(self, number: int) -> str:
        """How a message names a row."""
        return f"{'Row' if self.format is Format.PARQUET else 'Line'} {number}"


def folded(name: str) -> str:
    """What is left of a column's name without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(table: Table, name: str, advice: str = "") -> str:
    """The column as the file spells it. `advice` says how to name another."""
    if name in table.columns:
        return name
    alike = [column for column in table.columns if folded(column) == folded(name)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise DunnockError(
            f"{table.path} has the columns {listed(map(shown, alike))}, and {shown(name)} could "
            "mean any of them. Spell it as the file does."
        )
    hint = suggestion(folded(name), map(folded, table.columns))
    if not hint and table.format in (Format.CSV, Format.TSV):
        hint = " Its first row must name them, with no title above it."
    raise DunnockError(
        f"{table.path} has no column {shown(name)}, only {listed(map(shown, table.columns))}."
        f"{hint} {advice}".rstrip()
    )


def as_data(value: object) -> object:
    """In JSON's own types. It has no NaN or infinity, so they become null."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | str() | int():
            return value
        case dict():
            return {str(key): as_data(each) for key, each in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return as_data(value._asdict())
        case list() | tuple():
            return [as_data(each) for each in value]
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
    if dataclasses.is_dataclass(value):
        return {each.name: as_data(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return str(value)


def as_text(value: object) -> str:
    """Text as it is, null as nothing, and anything else as JSON spells it."""
    data = value if isinstance(value, float) else as_data(value)
    if data is None or isinstance(data, str):
        return data or ""
    return json.dumps(data, ensure_ascii=False)
