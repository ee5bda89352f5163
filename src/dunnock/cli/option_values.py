"""From what is typed, after a flag or after /set, to an option's value.

Text that does not fit is passed on as it is. It is refused where Python's values are, by an error
that says what the option takes.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from dunnock.errors import DunnockError, shown
from dunnock.files import read_text
from dunnock.options import (
    FIELDS,
    Bias,
    Flag,
    Function,
    Integer,
    Kind,
    Number,
    Pair,
    Several,
    Table,
    Token,
)

FROM_FILES = ("grammar", "json_schema")
_LISTS_OF_WORDS = ("order",)  # no item has a comma, so commas may divide them


class FileText(str):
    """The contents of a file. Messages show its path instead."""

    path: Path

    @classmethod
    def read(cls, path: Path) -> Self:
        text = cls(read_text(path).replace("\r\n", "\n"))
        text.path = path
        return text

    def __repr__(self) -> str:
        return str(self.path)


def kind_of(name: str) -> Kind:
    kind: Kind = FIELDS[name].metadata["kind"]
    return kind


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def from_flags(name: str, texts: Sequence[str]) -> object:
    """An option's value, from the text after each use of its flag."""
    kind = kind_of(name)
    if isinstance(kind, Table):
        return {key: value for text in texts for key, value in _entries(name, kind, text)}
    if isinstance(kind, Several):
        return [_one(name, kind.each, item) for text in texts for item in _items(name, kind, text)]
    return _one(name, kind, texts[-1])


def from_line(name: str, text: str) -> object:
    """As after a flag. With no shell and no repeating, JSON gives escapes and lists."""
    kind = kind_of(name)
    data = _json(text.lower() if isinstance(kind, Flag) else text)
    each = kind.each if isinstance(kind, Several) else kind
    if isinstance(data, bool) and isinstance(kind, Flag):
        return data
    if isinstance(data, list) and isinstance(kind, Several | Pair):
        if isinstance(each, Function):
            return from_flags(name, [str(item) for item in data])
        return data
    if isinstance(data, str):
        return data if isinstance(each, Token) else from_flags(name, [data])
    return from_flags(name, [text])


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _items(name: str, kind: Several, text: str) -> list[str]:
    if name in _LISTS_OF_WORDS or (isinstance(kind.each, Pair) and ":" in text):
        return [item.strip() for item in text.split(",")]
    return [text]


def _entries(name: str, kind: Table, text: str) -> list[tuple[object, object]]:
    if isinstance(data := _json(text), dict):
        return [(_one(name, kind.keys, key), value) for key, value in data.items()]
    # A token's name may have a comma or an equals sign in it, and a number has neither.
    entries = [item.rpartition("=") for item in text.split(",")]
    if not all(key for key, _, _ in entries):
        entries = [text.rpartition("=")]
    if not entries[0][0]:
        raise DunnockError(f"{flag_of(name)} takes KEY=NUMBER, not {shown(text)}.")
    return [(_one(name, kind.keys, k), _one(name, kind.values, v)) for k, _, v in entries]


def _one(name: str, kind: Kind, text: str) -> object:
    if name in FROM_FILES:
        return _file_text(name, text)
    with contextlib.suppress(ValueError):
        match kind:
            case Integer():
                return int(text)
            case Number() | Bias():
                return float(text)
            case Token() if text.isascii() and text.isdigit():
                return int(text)
            case Pair():
                first, second = re.split("[,:]", text)
                return _one(name, kind.first, first), _one(name, kind.second, second)
    if isinstance(kind, Function) and text not in kind.names:
        return _function(name, kind, text)
    return text


def _existing(name: str, text: str) -> Path:
    if not os.path.exists(path := os.path.expanduser(text)):
        raise DunnockError(f"{flag_of(name)} takes a file, and there is no {shown(text, 200)}.")
    return Path(path)


def _file_text(name: str, path: str) -> FileText:
    text = FileText.read(_existing(name, path))
    if not text.strip():
        raise DunnockError(f"{text.path} is empty. Write the {name.replace('_', ' ')} in it.")
    return text


def _function(name: str, kind: Function, text: str) -> Callable[..., Any]:
    from dunnock.tools.functions import load_function

    file, _, function = text.rpartition(":")
    if not file or not function.isidentifier():
        names = f"{', '.join(kind.names)} or " if kind.names else ""
        raise DunnockError(f"{flag_of(name)} takes {names}file.py:function, not {shown(text)}.")
    return load_function(_existing(name, file), function)
