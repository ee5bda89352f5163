"""Opening a file of rows, whatever its format."""

import os
from pathlib import Path

from dunnock.errors import DunnockError
from dunnock.files import opened, refuse_lfs_pointer
from dunnock.tools.rows.delimited import read_delimited
from dunnock.tools.rows.lines import read_json_lines, read_text_lines
from dunnock.tools.rows.table import Format, Table, format_of

_START_BYTES, _STRAY_NULS = 64, 2


def check_rereadable(path: Path) -> None:
    if not os.path.exists(path):
        raise DunnockError(f"There is no file {path}.")
    if not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "a pipe or a device, which is read only once"
        raise DunnockError(f"{path} is {kind}. Name a file.")


def read_rows(path: str | os.PathLike[str]) -> Table:
    """Reads the file through once, to count its rows and find its columns.

    A fault of the whole file is an error. A fault of one row is in that row.
    """
    path = Path(os.path.expanduser(path))
    check_rereadable(path)
    form = format_of(path)
    with opened(path) as file:
        start = file.read(_START_BYTES)
    refuse_lfs_pointer(path, start)
    if form is Format.PARQUET:
        from dunnock.tools.rows.parquet import read_parquet

        table = read_parquet(path)
    elif start.count(0) > _STRAY_NULS or start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise DunnockError(f"{path} is not UTF-8 text, but UTF-16 or binary. Save it as UTF-8.")
    elif form is Format.TEXT:
        table = read_text_lines(path)
    elif form is Format.JSONL:
        table = read_json_lines(path)
    else:
        table = read_delimited(path, form)
    if not table.count:
        header = " below its header" if table.columns and form in (Format.CSV, Format.TSV) else ""
        raise DunnockError(f"{path} has no rows{header}. Name a file that has some.")
    return table
