"""Elementwise expressions over leaves of any kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")


@dataclass(frozen=True)
class Formula:
    """A function of a plan's maps, applied to formulas, numbers and other leaves."""

    function: str
    arguments: tuple[Any, ...]

    def __add__(self, other: object) -> "Formula":
        return call("add", self, other)

    def __sub__(self, other: object) -> "Formula":
        return call("subtract", self, other)

    def __rsub__(self, other: object) -> "Formula":
        return call("subtract", other, self)

    def __mul__(self, other: object) -> "Formula":
        return call("multiply", self, other)

    def __truediv__(self, other: object) -> "Formula":
        return call("divide", self, other)

    def __rtruediv__(self, other: object) -> "Formula":
        return call("divide", other, self)

    def __neg__(self) -> "Formula":
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__


def call(function: str, *arguments: object) -> Formula:
    return Formula(function, tuple(float(x) if isinstance(x, int) else x for x in arguments))


def interpret(
    formula: object, leaf: Callable[[Any], Result], apply: Callable[..., Result]
) -> Result:
    """Works from the leaves up, with `apply(function, *results)`. A copy is skipped."""
    results: dict[int, Result] = {}

    def result_of(part: object) -> Result:
        if id(part) not in results:
            if not isinstance(part, Formula):
                results[id(part)] = leaf(part)
            elif part.function == "copy":
                results[id(part)] = result_of(part.arguments[0])
            else:
                results[id(part)] = apply(part.function, *map(result_of, part.arguments))
        return results[id(part)]

    return result_of(formula)


def substituted(formula: object, leaf: Callable[[Any], object]) -> Any:
    return interpret(formula, leaf, call)


def parts(formula: object) -> Iterator[Any]:
    """The formula, and all within it, each once."""
    seen, pending = set(), [formula]
    while pending:
        if id(part := pending.pop()) not in seen:
            seen.add(id(part))
            yield part
            pending.extend(part.arguments if isinstance(part, Formula) else ())
