"""The one error that users can cause, and helpers for wording it."""

from collections.abc import Iterable


class DunnockError(Exception):
    """Bad input of any kind. The message names the cause and the way out."""


class OutsideTableError(DunnockError, ValueError):
    """The model's fault, where a back end's other complaints are its caller's."""

    def __str__(self) -> str:
        return (
            "The model computed an index that lies outside its table. Its file may be damaged: "
            "copy or pack it again."
        )


class MemoryShortageError(DunnockError):
    """No fault of the request, which may well succeed another time."""


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def shown(value: object, most: int = 60) -> str:
    """A value from outside, quoted, escaped and cut short enough for a message."""
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, if one is near."""
    import difflib

    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
