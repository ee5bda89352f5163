"""A text file of any length, which is never held whole."""

import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dunnock.errors import DunnockError
from dunnock.files import opened, refuse_lfs_pointer
from dunnock.notices import Progress
from dunnock.tools.rows.reading import check_rereadable

_PART_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Corpus:
    """Its text has no byte-order mark, and every line ends in \\n."""

    path: Path
    size: int  # of that text, in UTF-8 bytes
    first_lines: dict[str, int]  # where each character first occurs

    def parts(self) -> Iterator[str]:
        return _parts(self.path)


def open_corpus(path: Path) -> Corpus:
    """Reads the file through once, so that a fault near its end costs no hours of scoring."""
    check_rereadable(path)
    size, line = 0, 1
    first_lines: dict[str, int] = {}
    with Progress("Reading the text", os.path.getsize(path)) as progress:
        for part in _parts(path):
            for character in sorted(set(part) - first_lines.keys(), key=part.index):
                first_lines[character] = line + part.count("\n", 0, part.index(character))
                if character == "\0" or "\udc80" <= character <= "\udcff":
                    raise DunnockError(
                        f"{path} is not UTF-8 text (line {first_lines[character]}). Save it as "
                        "UTF-8, or if it holds token ids, name the text that they came from."
                    )
            if not size:
                refuse_lfs_pointer(path, part.encode())
            size, line = size + len(part.encode()), line + part.count("\n")
            progress.reach(size)
    if not size:
        raise DunnockError(f"{path} is empty. Name a file that has some text.")
    return Corpus(path, size, first_lines)


def _parts(path: Path) -> Iterator[str]:
    # Bytes that are not UTF-8 get through, to be refused with their line's number.
    with opened(path) as file, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        yield from iter(functools.partial(text.read, _PART_CHARACTERS), "")
