"""Writing to standard output and error. On a terminal, text from outside is never a command."""

import contextlib
import enum
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from dunnock.errors import DunnockError
from dunnock.notices import logger

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def _harmless(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Colour(enum.IntEnum):
    """The terminal's own, which its theme keeps readable."""

    FAINT = 2
    RED = 31
    GREEN = 32
    YELLOW = 33
    MAGENTA = 35
    CYAN = 36


class Output:
    """Standard output, flushed as text comes."""

    def __init__(self) -> None:
        if sys.stdout is None:
            raise DunnockError("Standard output is closed, so there is nowhere to write.")
        self._stream: TextIO = sys.stdout
        self._on_terminal = self._stream.isatty()
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.has_colours = self._on_terminal and not is_plain
        if hasattr(self._stream, "reconfigure"):
            # A pipe gets UTF-8 whatever the locale; a terminal gets what it can show.
            encoding = None if self._on_terminal else "utf-8"
            self._stream.reconfigure(encoding=encoding, errors="backslashreplace")

    def write(self, text: str, colour: Colour | None = None) -> None:
        if self._on_terminal:
            text = _harmless(text)
        if colour and self.has_colours:
            text = f"\x1b[{colour}m{text}\x1b[0m"
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise DunnockError(f"Cannot write the output: {error.strerror}.") from error


def tell(message: str) -> None:
    """For what the user has asked to see, or must, even under --quiet."""
    print(_harmless(message), file=sys.stderr)


def report(error: object) -> None:
    tell(f"dunnock: {error}")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        return _harmless(prefix + record.getMessage())


@contextlib.contextmanager
def show_notices(level: int) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    previous = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous)
