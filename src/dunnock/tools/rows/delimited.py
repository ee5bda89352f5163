"""Reading CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dunnock.errors import DunnockError, shown
from dunnock.notices import notice
from dunnock.tools.rows.lines import LONGEST_ROW, legible, line_fault, numbered_lines
from dunnock.tools.rows.table import Format, Row, Table

_DELIMITERS = ",;\t|"
_UNDIVIDED = "\x00"  # the delimiter of a file with one column, whose commas are all text
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's
_SAMPLE = 50  # records
_BAD_QUOTE = (
    "A cell starts with a quote that is not closed at its very end. Put the whole cell in quotes, "
    "with not even a space after them, and double those within it."
)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    spaced: bool = False  # whether a space follows each delimiter
    quoted: bool = True


class _Record(NamedTuple):
    number: int
    cells: list[str]
    fault: str | None


def read_delimited(path: Path, form: Format) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_ROW))
    dialect = _dialect_of(path, form)
    records = _records(path, dialect)
    if (header := next(records, None)) is None:
        return Table(path, form, (), 0, lambda: iter(()))
    if header.fault:
        raise DunnockError(f"{path}, line {header.number}, names the columns. {header.fault}")
    names = [cell.strip() for cell in header.cells]
    named = max(place for place, name in enumerate(names, 1) if name)
    count, empty = 0, {place for place, name in enumerate(names) if not name}
    short, is_grid = 0, True  # `short` is the line of the first row that ends early
    for number, cells, fault in records:
        count += 1
        empty -= {place for place in empty if "".join(cells[place : place + 1]).strip()}
        if not fault:
            short = short or number * (len(cells) < named)
            is_grid &= len(cells) == len(names) and not any(c[:1] == " " for c in cells[named:])
    if not is_grid:
        # A spreadsheet may have a last column with no name. In a file that was typed, the header
        # has a delimiter too many, and what falls under it was cut from the cell before.
        empty.update(range(named, len(names)))
    places = _places(path, names, empty)
    if short:
        notice(
            f"{path} has rows with fewer cells than its header, first at line {short}. It is their "
            "last columns that are taken to be missing."
        )

    def read() -> Iterator[Row]:
        for record in itertools.islice(_records(path, dialect), 1, None):
            yield _row(record, places, header.cells)

    return Table(path, form, tuple(places), count, read)


def _places(path: Path, names: list[str], empty: set[int]) -> dict[str, int]:
    """Where each column is. One with neither a name nor a value is only padding."""
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        if place not in empty:
            column = name or (f"column {place + 1}" if "" in places else "")
            if places.setdefault(column, place) != place:
                raise DunnockError(f"{path} has two columns named {shown(column)}. Rename one.")
    return places


def _row(record: _Record, places: dict[str, int], header: list[str]) -> Row:
    number, cells, fault = record
    width = next(reversed(places.values())) + 1
    if not fault and "".join(cells[width:]).strip():
        fault = (
            f"It has {len(cells)} cells, and the header names {width}. Quote any cell that has the "
            "delimiter in it."
        )
    elif len(places) > 1 and cells == header:
        fault = "It repeats the header, as where two files were joined. Delete it."
    return Row(number, {name: cells[at] for name, at in places.items() if at < len(cells)}, fault)


def _dialect_of(path: Path, form: Format) -> _Dialect:
    """The header decides the delimiter. If it has several kinds, the first rows do."""
    first = next((line for _, line in numbered_lines(path) if line.strip()), "")
    if declared := _DECLARATION.fullmatch(first):
        delimiters = declared[1]
    else:
        delimiters = "\t" if form is Format.TSV and "\t" in first else _DELIMITERS
    fits: Counter[_Dialect] = Counter()
    for delimiter in delimiters:
        sample = _sample(path, plain := _Dialect(delimiter))
        if not sample:
            return plain
        names = sample[0].cells
        if len(names) > 1:
            named = [name for name in names[1:] if name.strip()]
            spaced = bool(named) and all(name.startswith(" ") for name in named)
            dialect = _Dialect(delimiter, spaced)
            whole = (each for each in _sample(path, dialect) if len(each.cells) == len(names))
            fits[dialect] = sum(1 for _ in whole)
    best = fits.most_common(2)
    if len(best) == 2 and best[0][1] == best[1][1] > 1:
        one, other = (shown(dialect.delimiter) for dialect, _ in best)
        raise DunnockError(
            f"The cells of {path} could be divided by {one} or by {other}. Say which in a first "
            f"line such as sep={best[0][0].delimiter}"
        )
    chosen = best[0][0] if best else _Dialect(_UNDIVIDED)
    if form is Format.TSV and any(each.fault == _BAD_QUOTE for each in _records(path, chosen)):
        # Spreadsheets quote their TSV. Most programs do not, and then a quote is only text.
        return _Dialect(chosen.delimiter, chosen.spaced, quoted=False)
    if not chosen.spaced and chosen.delimiter != "\t":
        return _Dialect(chosen.delimiter, _has_spaced_quotes(path, chosen.delimiter))
    return chosen


def _has_spaced_quotes(path: Path, delimiter: str) -> bool:
    """As in `1, "a, b"`, which no spreadsheet writes, and people type under any header."""
    if not any(f'{delimiter} "' in line for _, line in numbered_lines(path)):
        return False
    plain, spaced = (_records(path, _Dialect(delimiter, spaced)) for spaced in (False, True))
    for one, other in zip(plain, spaced, strict=False):
        if [cell.lstrip() for cell in one.cells] != [cell.lstrip() for cell in other.cells]:
            return not other.fault  # in `1, "No," she said` the quotes are text
    return False


def _sample(path: Path, dialect: _Dialect) -> list[_Record]:
    return list(itertools.islice(_records(path, dialect), _SAMPLE))


def _records(path: Path, dialect: _Dialect) -> Iterator[_Record]:
    """Those that are not blank. A stray quote spoils its own line, and swallows no other."""
    lines = itertools.dropwhile(_is_preamble, numbered_lines(path))
    taken: list[tuple[int, str]] = []  # by the record being read
    returned: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        length = 0
        while line := (returned.popleft() if returned else next(lines, None)):
            length = length + len(line[1]) if taken else len(line[1])
            taken.append(line)
            if length > LONGEST_ROW:
                raise csv.Error
            yield line[1]

    while True:
        reader = csv.reader(
            feed(),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.spaced,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                if (text := "".join(cells)).strip():
                    fault = line_fault(text)
                    yield _Record(taken[0][0], list(map(legible, cells)) if fault else cells, fault)
                taken.clear()
            return
        except csv.Error:
            number, text = taken[0]
            yield _Record(number, [], line_fault(text) or _BAD_QUOTE)
            returned.extendleft(reversed(taken[1:]))
            taken.clear()


def _is_preamble(line: tuple[int, str]) -> bool:
    return not line[1].strip(_DELIMITERS + " \n") or bool(_DECLARATION.fullmatch(line[1]))
