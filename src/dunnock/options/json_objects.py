"""Python's JSON reader keeps the last of two like keys in silence, which would lose a value."""

from typing import Any

from dunnock.errors import shown


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Like the reader itself, it raises `ValueError`."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {shown(key)} twice")
        found[key] = value
    return found
