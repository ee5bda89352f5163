"""Chunked recurrences. With chunks of one token, they are loops over positions like any other."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

_CHUNK_LENGTH = re.compile(r"_?chunk(_?(size|len|length))?", re.IGNORECASE)


def chunk_lengths(module: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where they are kept: on its parts, and on the settings that those hold."""
    parts = [vars(part) for part in module.modules()]
    held = [getattr(each, "__dict__", each) for part in parts for each in part.values()]
    holders = {id(each): each for each in parts + held if isinstance(each, dict)}
    return [
        (holder, name)
        for holder in holders.values()
        for name, value in holder.items()
        if type(value) is int and value > 1 and _CHUNK_LENGTH.fullmatch(str(name))
    ]


@contextlib.contextmanager
def chunks_of_one(module: torch.nn.Module) -> Iterator[None]:
    """Should that change the model's result, verification will notice."""
    before = [(holder, name, holder[name]) for holder, name in chunk_lengths(module)]
    try:
        for holder, name, _ in before:
            holder[name] = 1
        yield
    finally:
        for holder, name, value in before:
            holder[name] = value
