"""Which of the user's Python files is meant, and its text."""

import importlib.util
from pathlib import Path

from dunnock.errors import DunnockError
from dunnock.files import read_bytes


def split_code(code: str) -> tuple[str, str | None]:
    """The file or module that `--code` names, and the class or function in it, if one is named.

    A path may have colons of its own, as after a drive's letter.
    """
    place, colon, entry = code.rpartition(":")
    is_name = all(map(str.isidentifier, entry.split("."))) and not entry.endswith(".py")
    return (place, entry) if colon and is_name else (code, None)


def read_python(path: Path) -> str:
    """Decoded as Python does it: as UTF-8, unless it has a coding line."""
    try:
        return importlib.util.decode_source(read_bytes(path))
    except (SyntaxError, UnicodeDecodeError):
        raise DunnockError(
            f"{path} is not UTF-8 text, and no coding line says what it is. Save it as UTF-8."
        ) from None
