"""Notes that every row would repeat are given once."""

import contextlib
import logging
import re

from dunnock.notices import once_for_each

_MOST_KINDS = 30
_PARTICULARS = re.compile(r"[0-9]+|'.*'")


def each_note_once() -> contextlib.AbstractContextManager[None]:
    return once_for_each(_kind, _MOST_KINDS)


def _kind(record: logging.LogRecord) -> str | None:
    return None if record.levelno < logging.WARNING else _PARTICULARS.sub("", record.getMessage())
