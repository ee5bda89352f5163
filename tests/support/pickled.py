"""Classes of the kind that training scripts pickle beside their weights."""

import dataclasses
import enum
import pathlib


@dataclasses.dataclass
class Config:
    n_head: int
    out: pathlib.Path | None = None


@dataclasses.dataclass
class Slotted:
    __slots__ = ("n_head",)
    n_head: int


class Model:
    @dataclasses.dataclass
    class Config:
        n_head: int


class Colour(enum.Enum):
    RED = "red"


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call
