"""The leaves of formulas over a pair of positions, and what is done to such formulas."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.capture.formula import Formula, call, parts, substituted
from dunnock.capture.recording.labels import Array
from dunnock.capture.recording.trace import Operand, Trace
from dunnock.capture.refusal import Site


@dataclass(frozen=True, eq=False)
class Term:
    """What each head reads at one side's position: its row of an operand `[rows, size]`."""

    side: int
    operand: Operand
    rows: Array  # [heads]


@dataclass(frozen=True, eq=False)
class Product:
    """The dot product of a term of each side."""

    terms: tuple[Term, Term]


@dataclass(frozen=True, eq=False)
class Table:
    """Constants `[rows, side 0, side 1]`, where any length may be 1."""

    array: Array
    rows: Array  # [heads]


@dataclass(frozen=True, eq=False)
class Normalised:
    """The softmax of a formula along a side."""

    scores: Any
    side: int
    site: Site
    sinks: Array | None = None  # [heads]


def selected(formula: object, heads: Array, swap: bool = False) -> Any:
    """The formula for these of its heads, with its sides exchanged if `swap`."""

    def leaf(part: object) -> object:
        match part:
            case Term():
                return Term(part.side ^ swap, part.operand, part.rows[heads])
            case Product():
                return Product(tuple(map(leaf, part.terms[:: -1 if swap else 1])))  # type: ignore[arg-type]
            case Table():
                return Table(part.array.swapaxes(1, 2) if swap else part.array, part.rows[heads])
            case Normalised():
                scores = selected(part.scores, heads, swap)
                sinks = None if part.sinks is None else part.sinks[heads]
                return Normalised(scores, part.side ^ swap, part.site, sinks)
        return part

    return substituted(formula, leaf)


def operands_in(formula: object) -> list[Operand]:
    found = []
    for part in parts(formula):
        if isinstance(part, Normalised):
            found += operands_in(part.scores)
        elif isinstance(part, Product):
            found += [term.operand for term in part.terms]
        elif isinstance(part, Term):
            found.append(part.operand)
    return list(dict.fromkeys(found))


def as_softmax(trace: Trace, formula: object) -> object:
    """`exp(x - max(x)) / sum(exp(x - max(x)))` as the softmax that it is; else the formula."""
    if not isinstance(formula, Formula) or formula.function != "divide":
        return formula
    weights, total = formula.arguments
    side = _side_summed(trace, total, weights)
    if side is None or not isinstance(weights, Formula) or weights.function != "exp":
        return formula
    (scores,) = weights.arguments
    if isinstance(scores, Formula) and scores.function == "subtract":
        plain, offset = scores.arguments
        if isinstance(offset, Term) and offset.side != side:  # the same for all keys
            scores = plain
    return call("copy", Normalised(scores, side, trace.site))


def _side_summed(trace: Trace, term: object, formula: object) -> int | None:
    if not isinstance(term, Term) or len(term.operand.pieces) != 1:
        return None
    columns = term.operand.pieces[0].columns[term.rows]
    node = trace.node_of(columns[0])
    if node.summed is None:
        return None
    reduced = selected(node.summed, columns - node.first, swap=bool(term.side))
    return 1 - term.side if _same(reduced, formula) else None


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    match a:
        case Formula():
            return a.function == b.function and all(map(_same, a.arguments, b.arguments))
        case Product():
            return all(map(_same, a.terms, b.terms))
        case Term():
            return a.operand is b.operand and a.side == b.side and np.array_equal(a.rows, b.rows)
        case Table():
            return np.array_equal(a.array, b.array) and np.array_equal(a.rows, b.rows)
    return bool(a == b)
