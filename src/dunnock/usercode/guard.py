"""What surrounds every call into the user's code."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dunnock.errors import DunnockError
from dunnock.usercode.libraries import is_users


class _Output:
    """Stands for `sys.stdout`. Only the threads that are in user code are sent elsewhere."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[int] = []
        self._muted: set[int] = set()
        self._real = sys.stdout

    def __getattr__(self, name: str) -> Any:
        thread = threading.get_ident()
        if thread in self._muted and name == "write":
            return len
        return getattr(sys.stderr if thread in self._threads else self._real, name)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For trials, which would repeat what the code prints, with sizes that are wrong."""
        self._muted.add(threading.get_ident())
        try:
            yield
        finally:
            self._muted.discard(threading.get_ident())

    @contextlib.contextmanager
    def diverted(self) -> Iterator[None]:
        with self._lock:
            if sys.stdout is not self:
                self._real, sys.stdout = sys.stdout, self
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(threading.get_ident())
                if not self._threads and sys.stdout is self:
                    sys.stdout = self._real


_OUTPUT = _Output()
muted = _OUTPUT.muted


@contextlib.contextmanager
def user_code(
    doing: str = "Running the model", passing: type[Exception] = DunnockError
) -> Iterator[None]:
    """Sends prints to standard error, and turns an exception into one that shows its line."""
    with _OUTPUT.diverted():
        try:
            yield
        except (DunnockError, passing):
            raise
        except (Exception, SystemExit) as error:
            raise DunnockError(f"{doing} failed: {described(error)}") from error


def described(error: BaseException) -> str:
    """The error, and the innermost line of the user's that led to it."""
    if isinstance(error, DunnockError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        place = _place(error.filename, error.lineno, error.text)
        return f"{type(error).__name__}: {error.msg}{place}"
    text = f"{type(error).__name__}: {str(error).strip()[:400]}".removesuffix(": ")
    if isinstance(error, ModuleNotFoundError) and error.name:
        text += f". Install the library that provides {error.name.partition('.')[0]}."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users(frame.filename)]
    # An installed model has no line of the user's. Its own is the next best.
    own = own or [frame for frame in frames if "modeling_" in Path(frame.filename).name]
    return text + (_place(own[-1].filename, own[-1].lineno, own[-1].line) if own else "")


def _place(file: str, line: int | None, text: str | None) -> str:
    return f"\n  {file}, line {line}\n    {(text or '').strip()}".rstrip()
