"""Which keys an attention sees, judged by effect: a mask of -1e4 is as good as one of -inf."""

import numpy as np

from dunnock.capture.formula import interpret
from dunnock.capture.recording.labels import Array, compressed
from dunnock.capture.recording.pair_formulas import Product, Table, Term
from dunnock.capture.refusal import leak
from dunnock.plan import FUNCTIONS

_PROBES = ((0.3, 1.0), (-0.7, 0.0))  # a product, and a term, which may be a padding mask
_HIDES_THE_FUTURE = -100  # a score whose weight is below float32's smallest normal number
_HIDES_THE_PAST = -1000  # a key that is only far away, as under ALiBi, is not cut off


def window_of(formula: object, length: int, *, softmax: bool) -> int | None:
    """How many of the latest positions are seen, if not all. Later ones must be hidden."""
    seen = np.zeros((length, length), bool)
    future = ~np.tri(length, dtype=bool)
    for product, term in _PROBES:

        def leaf(part: object, product: float = product, term: float = term) -> Array:
            if isinstance(part, Table):
                return rows_of(part)
            number = (
                product if isinstance(part, Product) else term if isinstance(part, Term) else part
            )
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
