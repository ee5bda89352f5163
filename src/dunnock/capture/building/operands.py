"""An operand's value, from how it was read at each position.

The way it was read last holds for all later positions. Where the first few differ, as they do in
a model that pads or starts from a learned state, the position selects among the ways.
"""

import itertools
from collections.abc import Callable

import numpy as np

from dunnock.capture.building.builder import Builder
from dunnock.capture.recording.labels import CONSTANT, Array, compressed
from dunnock.capture.recording.trace import Operand, Piece
from dunnock.capture.refusal import irregular
from dunnock.plan import Value

Finder = Callable[[Array, int], Array]
"""(columns, how far back) to the builder's numbers for those elements."""

_MOST_WAYS = 16
_MOST_DISTANCES = 256


def ways_of(operand: Operand) -> list[list[Piece]]:
    """Runs of pieces, the latest first, that read as their first does but for more constants."""
    ways: list[list[Piece]] = []
    for piece in sorted(operand.pieces, key=lambda each: -each.positions[0]):
        steady = ways[-1][0] if ways else None
        if steady and np.all(
            (piece.columns == CONSTANT)
            | ((piece.columns == steady.columns) & (piece.back == steady.back))
        ):
            ways[-1].append(piece)
        else:
            ways.append([piece])
    if len(ways) > _MOST_WAYS or len(np.unique(ways[0][0].back)) > _MOST_DISTANCES:
        raise irregular()
    return ways


def value_of(builder: Builder, operand: Operand, find: Finder) -> Value:
    ways = ways_of(operand)
    value = _read(builder, operand.shape, ways[0], find)
    for later, earlier in itertools.pairwise(ways):
        start = later[-1].positions[0]
        builder.is_limited |= 2 * start >= builder.length
        is_early = builder.apply("less", builder.position(), builder.constant(start))
        value = builder.apply(
            "where", is_early, _read(builder, operand.shape, earlier, find), value
        )
    return value


def _read(builder: Builder, shape: tuple[int, ...], way: list[Piece], find: Finder) -> Value:
    columns, back = way[0].columns, way[0].back
    elements = np.full(len(columns), builder.elements(builder.constant(0)))
    for distance in np.unique(back[columns != CONSTANT]):
        own = (back == distance) & (columns != CONSTANT)
        elements[own] = find(columns[own], int(distance))
    # A longer text might have looked further back still.
    builder.is_limited |= bool(4 * back.max() >= builder.length)
    if all(piece.values is None for piece in way):
        return builder.gathered(elements.reshape(shape))

    # Only up to where nothing changes any more, which is usually within a few positions.
    steady = way[0].values is None or len(way[0].values) == 1
    count = (way[0].positions[0] if steady else way[0].positions[-1]) + 1
    values = np.zeros((count, len(columns)), np.float32)
    is_constant = np.zeros(values.shape, bool)
    for piece in way:  # each also fills the positions before it, until an earlier one does
        own_values = np.zeros((1, 1)) if piece.values is None else piece.values
        rows = np.searchsorted(piece.positions, np.arange(min(count, piece.positions[-1] + 1)))
        values[: len(rows)] = own_values[np.minimum(rows, len(own_values) - 1)]
        is_constant[: len(rows)] = piece.columns == CONSTANT
    if is_constant.all():
        return builder.broadcast(builder.by_position(values.reshape(count, *shape)), shape)
    # What is read from before the start of the text is zero already.
    first = way[-1].positions[0]
    already = (values == 0) & (np.maximum(np.arange(count), first)[:, None] < back)
    is_constant = compressed((is_constant & ~already).reshape(count, *shape))
    constants = builder.by_position(values.reshape(count, *shape))
    read = builder.gathered(elements.reshape(shape))
    return builder.apply("where", builder.by_position(is_constant), constants, read)
