"""The kinds of value that options and settings take."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dunnock.errors import DunnockError, shown


class Kind(Protocol):
    """What values an option takes."""

    @property
    def description(self) -> str: ...

    def accept(self, value: object) -> object:
        """The value in its plain form. Raises ValueError if it is not of this kind."""


@dataclass(frozen=True)
class Integer:
    least: int
    most: int | None = None

    @property
    def description(self) -> str:
        limit = "up" if self.most is None else f"to {self.most}"
        return f"a whole number from {self.least} {limit}"

    def accept(self, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ValueError
        number = int(value)
        if number < self.least or (self.most is not None and number > self.most):
            raise ValueError
        return number


@dataclass(frozen=True)
class Number:
    least: float
    most: float = math.inf
    above_least: bool = False

    @property
    def description(self) -> str:
        if self.least == -math.inf:
            return "a finite number"
        if self.above_least and self.most < math.inf:
            return f"a number above {self.least:g}, up to {self.most:g}"
        if self.above_least:
            return f"a finite number above {self.least:g}"
        if self.most == math.inf:
            return f"a finite number from {self.least:g} up"
        return f"a number from {self.least:g} to {self.most:g}"

    def accept(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ValueError
        number = float(value)
        in_range = math.isfinite(number) and self.least <= number <= self.most
        if not in_range or (self.above_least and number == self.least):
            raise ValueError
        return number


class Flag:
    description = "true or false"

    def accept(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise ValueError
        return value


@dataclass(frozen=True)
class Choice:
    choices: tuple[str, ...]

    @property
    def description(self) -> str:
        return "one of " + ", ".join(self.choices)

    def accept(self, value: object) -> str:
        if not isinstance(value, str) or value not in self.choices:
            raise ValueError
        return value


class Text:
    description = "text that is not empty"

    def accept(self, value: object) -> str:
        if not isinstance(value, str) or not value:
            raise ValueError
        return value


class Token:
    description = "a token's id or name"

    def accept(self, value: object) -> int | str:
        return Text().accept(value) if isinstance(value, str) else Integer(0).accept(value)


@dataclass(frozen=True)
class Several:
    each: Kind

    @property
    def description(self) -> str:
        return f"{self.each.description}, or a list of such"

    def accept(self, value: object) -> tuple[object, ...]:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            return tuple(self.each.accept(item) for item in value)
        return (self.each.accept(value),)


@dataclass(frozen=True)
class Pair:
    first: Kind
    second: Kind
    description: str

    def accept(self, value: object) -> tuple[object, object]:
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple):
            raise ValueError
        first, second = value
        return self.first.accept(first), self.second.accept(second)


@dataclass(frozen=True)
class Table:
    keys: Kind
    values: Kind

    @property
    def description(self) -> str:
        return f"a mapping from {self.keys.description} to {self.values.description}"

    def accept(self, value: object) -> dict[object, object]:
        if not isinstance(value, Mapping):
            raise ValueError
        return {self.keys.accept(key): self.values.accept(each) for key, each in value.items()}


class Bias:
    description = "a finite number, or -inf"

    def accept(self, value: object) -> float:
        is_ban = isinstance(value, numbers.Real) and float(value) == -math.inf
        return -math.inf if is_ban else Number(-math.inf).accept(value)


@dataclass(frozen=True)
class Function:
    """A user's own function, or the name of one that is built in."""

    arguments: str
    names: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return "".join(f"{name}, " for name in self.names) + (
            f"{'or ' if self.names else ''}a function of ({self.arguments})"
        )

    def accept(self, value: object) -> object:
        return value if callable(value) else Choice(self.names).accept(value)


class Schema:
    description = "a JSON schema, as a mapping or as text"

    def accept(self, value: object) -> object:
        return value if isinstance(value, Mapping | bool) else Text().accept(value)


DRAFTERS = ("lookup", "self", "head")


class Draft:
    description = (
        f"{', '.join(DRAFTERS)}, a draft head's or model's path, a hub name, or a dunnock.Model"
    )

    def accept(self, value: object) -> object:
        if hasattr(value, "_speaker"):  # a `Model`, which is far above this module
            return value
        if isinstance(value, os.PathLike):  # made absolute, it is never taken for a name
            value = os.path.abspath(os.path.expanduser(value))
        return Text().accept(value)


def checked(name: str, kind: Kind, value: object) -> Any:
    """`value` in its plain form, or an error that says what `name` takes."""
    try:
        return kind.accept(value)
    except (ValueError, OverflowError):
        raise DunnockError(f"{name} must be {kind.description}, not {shown(value)}.") from None
