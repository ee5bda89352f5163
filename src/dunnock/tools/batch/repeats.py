"""Notes that every row would repeat are given once."""

import contextlib
import logging
import re
from collections.abc import Iterator

from dunnock.notices import logger

_MOST_KINDS = 30
_PARTICULARS = re.compile(r"[0-9]+|'.*'")


@contextlib.contextmanager
def each_note_once() -> Iterator[None]:
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind = _PARTICULARS.sub("", record.getMessage())
        if kind in seen or len(seen) == _MOST_KINDS:
            return False
        seen.add(kind)
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
