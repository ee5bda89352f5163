"""Which files the user's code reads, through whatever library, so that a cache can watch them."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

_lists: dict[int, list[str]] = {}  # by thread


@contextlib.contextmanager
def files_opened(paths: list[str]) -> Iterator[None]:
    """Adds each path that this thread opens to read. A library's native code goes unseen."""
    _install()
    _lists[threading.get_ident()] = paths
    try:
        yield
    finally:
        _lists.pop(threading.get_ident(), None)


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)  # it cannot be removed, so there is only ever one


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (paths := _lists.get(threading.get_ident())) is not None:
        path, _, flags = arguments
        if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            paths.append(os.fsdecode(path))
