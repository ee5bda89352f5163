"""Why a model has no plan, and which line of the user's is the cause."""

import functools
import itertools
import linecache
import os
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

# Each ends in a separator, so that `torchtune` does not pass for `torch`.
_NOT_THE_USERS = tuple(
    f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)


class Site(NamedTuple):
    """A PyTorch op, and the line that called it."""

    op: str
    file: str
    line: int


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def current_site(op: str) -> Site:
    for frame in _callers():
        file = frame.f_code.co_filename
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if not file.startswith(_NOT_THE_USERS) and package != "einops":
            return Site(op, file, frame.f_lineno)
    return Site(op, "", 0)


def call_path() -> int:
    """A number that is the same each time a loop comes round to the same place."""
    return hash(tuple(_span(frame.f_code, frame.f_lasti) for frame in _callers()))


@functools.lru_cache(4096)
def _span(code: CodeType, offset: int) -> Hashable:
    """The offset itself will not do: Python moves a call to another instruction once it is hot."""
    return code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None))


class Refusal(Exception):
    """`reason` follows the op's name in a sentence. `leak`: a position reads later tokens."""

    def __init__(self, reason: str, site: Site | None = None, *, leak: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.site = site
        self.leak = leak

    def at(self, site: Site) -> "Refusal":
        self.site = self.site or site
        return self

    def without_leak(self) -> "Refusal":
        """For a model that has been measured to be causal: what it reads ahead must cancel out."""
        return Refusal(irregular().reason, self.site)

    @property
    def op(self) -> str:
        return self.site.op if self.site else "the model"

    @property
    def where(self) -> str:
        if self.site is None or not self.site.file:
            return ""
        _, file, line = self.site
        return f"{Path(file).name}:{line}: {linecache.getline(file, line).strip()}".rstrip(": ")

    def __str__(self) -> str:
        return f"{self.op} {self.reason}" + (f", at {self.where}" if self.where else "")


def leak() -> Refusal:
    return Refusal("lets a position read later tokens", leak=True)


def irregular() -> Refusal:
    return Refusal("mixes positions in a way that has no form for one token")
