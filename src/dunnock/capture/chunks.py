"""Chunked recurrences. With chunks of one token, they are loops over positions like any other."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from dunnock.usercode.calling.chunks import lengths_named

_CHUNK_LENGTH = re.compile(r"_?chunk(_?(size|len|length))?", re.IGNORECASE)


def chunk_lengths(module: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    return lengths_named(module, _CHUNK_LENGTH)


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
