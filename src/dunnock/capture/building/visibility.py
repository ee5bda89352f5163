"""Which keys an attention sees, judged by effect: a mask of -1e4 is as good as one of -inf."""

import itertools
import random

import numpy as np

from dunnock.capture.formula import interpret, parts
from dunnock.capture.recording.labels import Array, compressed
from dunnock.capture.recording.pair_formulas import Product, Table, Term
from dunnock.capture.refusal import leak
from dunnock.plan import FUNCTIONS

_Terms = dict[object, float]

_MOST_PROBES = 16
_HIDES_THE_FUTURE = -100  # a score whose weight is below float32's smallest normal number
_HIDES_THE_PAST = -1000  # a key that is only far away, as under ALiBi, is not cut off


def _probes(formula: object) -> list[tuple[float, _Terms]]:
    """Products, with terms that are on or off, as they may be masks that the tokens decide."""
    terms = [part for part in parts(formula) if isinstance(part, Term)]
    switches = list(itertools.islice(itertools.product((1.0, 0.0), repeat=len(terms)), 1 << 12))
    if len(switches) > _MOST_PROBES:
        switches = [switches[0], switches[-1], *random.Random(0).sample(switches, _MOST_PROBES)]
    products = itertools.cycle((0.3, -0.7))
    return [
        (next(products), dict(zip(terms, each, strict=True)))
        for each in (switches if terms else switches * 2)
    ]


def window_of(formula: object, length: int, *, softmax: bool) -> int | None:
    """How many of the latest positions are seen, if not all. Later ones must be hidden."""
    seen = np.zeros((length, length), bool)
    future = ~np.tri(length, dtype=bool)
    for product, terms in _probes(formula):

        def leaf(part: object, product: float = product, terms: _Terms = terms) -> Array:
            if isinstance(part, Table):
                return rows_of(part)
            number = product if isinstance(part, Product) else terms.get(part, part)
            return np.full((1, 1, 1), number, np.float32)

        with np.errstate(all="ignore"):
            weights = interpret(formula, leaf, lambda function, *xs: FUNCTIONS[function](*xs))
        strongest = np.fmax.reduce(weights if softmax else np.abs(weights))
        if (future & (strongest > (_HIDES_THE_FUTURE if softmax else 0))).any():
            raise leak()
        seen |= ~(strongest <= (_HIDES_THE_PAST if softmax else 0)) & ~future
    reach = np.arange(length) + 1 - seen.argmax(axis=1)
    window = int(reach[seen.any(axis=1)].max(initial=1))
    return window if window < length else None


def rows_of(table: Table) -> Array:
    """`[heads or 1, queries or 1, keys or 1]`."""
    rows = compressed(table.rows)
    return table.array if np.array_equal(rows, np.arange(len(table.array))) else table.array[rows]


def by_distance(table: Array, window: int | None) -> Array | None:
    """`[heads, T, T]` as `[heads, distances]`, if that is all that its visible part depends on."""
    last = table[:, -1, ::-1][:, :window]
    for distance in range(last.shape[1]):
        diagonal, expected = table.diagonal(-distance, 1, 2), last[:, distance, None]
        if not (diagonal == expected).all() and not np.allclose(diagonal, expected, 1e-6, 0):
            return None
    return compressed(last)
