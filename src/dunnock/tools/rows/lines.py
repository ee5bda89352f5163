"""Files with one row to a line: plain text, and JSON Lines."""

import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from dunnock.errors import DunnockError, shown
from dunnock.files import opened, unique_keys
from dunnock.tools.rows.table import Format, Row, Table

TEXT_COLUMN = "prompt"
LONGEST_ROW = 1 << 24  # characters
MOST_COLUMNS = 10_000
_DEEPEST = 100

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "It is not UTF-8 text. Save the file as UTF-8."
TOO_LONG = f"It is longer than {LONGEST_ROW:,} characters. Shorten it."


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Any line ending becomes \\n. A line past the limit is cut just after it."""
    with opened(path) as file:
        # Bytes that are not UTF-8 get through, so that they spoil only their own row.
        text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
        read = functools.partial(text.readline, LONGEST_ROW + 1)
        for number, line in enumerate(iter(read, ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = read()
            # Files that were joined with `cat` have a byte-order mark at each seam.
            yield number, line.removeprefix("\ufeff")


def line_fault(text: str) -> str | None:
    if len(text) > LONGEST_ROW:
        return TOO_LONG
    return NOT_UTF8 if _UNDECODED.search(text) else None


def legible(text: str) -> str:
    return _UNDECODED.sub("\ufffd", text)


def read_text_lines(path: Path) -> Table:
    def read() -> Iterator[Row]:
        for number, line in numbered_lines(path):
            if line.strip():
                text = line.removesuffix("\n")
                fault = line_fault(text)
                yield Row(number, {} if fault == TOO_LONG else {TEXT_COLUMN: legible(text)}, fault)

    return Table(path, Format.TEXT, (TEXT_COLUMN,), sum(1 for _ in read()), read)


def read_json_lines(path: Path) -> Table:
    """The columns are every key that a row has, in the order that they first appear."""

    def read() -> Iterator[Row]:
        return (_json_row(number, line) for number, line in numbered_lines(path) if line.strip())

    columns: dict[str, None] = {}
    count, first = 0, None
    for row in read():
        count, first = count + 1, first or row
        columns.update(dict.fromkeys(row.values))
        if len(columns) > MOST_COLUMNS:
            raise DunnockError(f"{path} has over {MOST_COLUMNS:,} keys. Keep those that you need.")
    start = next((line.strip() for _, line in numbered_lines(path) if line.strip()), "")
    if first and first.fault and (start == "{" or (start[0] == "[" and start[-1] != "]")):
        columns = {}  # one document over many lines, some of which may be objects by chance
    if first and not columns:
        raise DunnockError(
            f"{path} is not JSON Lines, which has one whole object on each line. Line "
            f"{first.number}: {first.fault or 'It has no keys.'} `jq -c '.[]'` converts an array."
        )
    return Table(path, Format.JSONL, tuple(columns), count, read)


def _json_row(number: int, line: str) -> Row:
    text = line.strip()
    if (fault := line_fault(text)) == TOO_LONG:
        return Row(number, {}, fault)
    try:
        values = _DECODER.decode(legible(text))
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        return Row(number, {}, fault or f"It is not valid JSON: {problem} of {shown(text)}.")
    except ValueError as error:
        return Row(number, {}, f"Its JSON cannot be used: {error}.")
    except RecursionError:
        values = None
    else:
        if not isinstance(values, dict):
            return Row(number, {}, f"It must be a JSON object, not {shown(text)}.")
    if values is None or (text.count("[") + text.count("{") > _DEEPEST and _is_too_deep(values)):
        return Row(number, {}, f"Its JSON is nested more than {_DEEPEST} deep.")
    return Row(number, values, fault, None if fault else text)


def _is_too_deep(value: object, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    within = value.values() if isinstance(value, dict) else value
    return depth == _DEEPEST or any(_is_too_deep(each, depth + 1) for each in within)
