"""Tensors with an element for each pair of positions: attention scores, and their kin.

They are kept as formulas, one for each head, until a sum over the keys makes a row of them again.
Which of the two positions is the key is not known before then, so they are called sides 0 and 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.capture.recording.labels import (
    CONSTANT,
    Array,
    Labels,
    Traced,
    compressed,
    distinct_positions,
    varying_axes,
)
from dunnock.capture.recording.pair_formulas import Table, Term, selected
from dunnock.capture.recording.trace import Operand, Trace
from dunnock.capture.refusal import Refusal, irregular


def time_axis(trace: Trace, position: Array) -> int | None:
    """The axis along which the positions run over the whole text, if there is just one."""
    axes = varying_axes(position)
    if not axes or not trace.spans_text(len(distinct_positions(position))):
        return None
    if len(axes) > 1:
        latest = {axis: position.max(tuple(set(axes) - {axis})) for axis in axes}
        return max(axes, key=lambda axis: len(distinct_positions(latest[axis])))
    return axes[0]


@dataclass(frozen=True)
class Side:
    """An axis that holds every position, perhaps several times over, as when merged with heads."""

    axis: int
    order: Array  # [positions, copies]: indices along it

    @classmethod
    def along(cls, trace: Trace, axis: int, length: int, position: Array | None) -> "Side":
        if length == trace.length:
            return cls(axis, np.arange(length)[:, None])
        if position is None or length % trace.length or position.shape[axis] != length:
            raise irregular()
        latest = np.moveaxis(position, axis, 0).reshape(length, -1).max(axis=1)
        order = np.argsort(latest, kind="stable").reshape(trace.length, -1)
        if (latest[order] != np.arange(trace.length)[:, None]).any():
            raise irregular()
        return cls(axis, order)

    @property
    def copies(self) -> int:
        return int(self.order.shape[1])

    def split(self, array: Array, axis: int) -> Array:
        """With that axis turned into `[positions or 1, copies or 1]`."""
        if array.shape[axis] == 1 or self.copies == 1:
            return np.expand_dims(array, axis + 1)
        return compressed(np.take(array, self.order, axis), (axis, axis + 1))

    def labels(self, rank: int) -> tuple[Array, Array]:
        """The position, and the number of the copy, at each index."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        position, copy = np.divmod(np.argsort(self.order.ravel()), self.copies)
        return position.reshape(shape), compressed(copy.reshape(shape))


class Grid:
    """The axes of a tensor of pairs: two sides, and heads, which are all the rest."""

    def __init__(self, trace: Trace, shape: Sequence[int], sides: tuple[Side, Side]) -> None:
        self._trace = trace
        self.sides = sides
        self._axes = sides[0].axis, sides[1].axis
        self._rank = len(shape)
        self._others = [axis for axis in range(len(shape)) if axis not in self._axes]
        self._heads = (*(shape[axis] for axis in self._others), sides[0].copies, sides[1].copies)
        self.heads = math.prod(self._heads)

    @classmethod
    def of(cls, trace: Trace, shape: Sequence[int], labels: Labels) -> "Grid":
        sides = []
        for position in (labels.position, labels.key):
            if len(axes := varying_axes(position)) != 1 or position.min() == CONSTANT:
                raise irregular()
            sides.append(Side.along(trace, axes[0], shape[axes[0]], position))
        if sides[0].axis == sides[1].axis:
            raise irregular()
        return cls(trace, shape, (sides[0], sides[1]))

    def side_on(self, axis: int) -> int:
        """Which side the keys are, if they run along this axis."""
        if axis not in self._axes or self.sides[self._axes.index(axis)].copies > 1:
            raise irregular()
        return self._axes.index(axis)

    def _arranged(self, array: Array) -> Array:
        """To `[side 0, side 1, *heads]`, where any length may be 1."""
        array = array.transpose(*self._axes, *self._others)
        array = self.sides[0].split(self.sides[1].split(array, 1), 0)
        return np.moveaxis(array, (1, 3), (-2, -1))

    def _rows(self, shape: Sequence[int]) -> Array:
        return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), self._heads).ravel()

    def formula_of(self, traced: Traced) -> Any:
        labels = traced.labels
        if labels.is_constant:
            array = self._arranged(compressed(traced.values()))
            if array.size == 1:
                return float(array.item())
            table = np.moveaxis(array.reshape(*array.shape[:2], -1), 2, 0)
            return Table(self._trace.interned(table), self._rows(array.shape[2:]))
        column, position, key = labels.each(self._arranged)
        if labels.is_paired:
            return self._pairs(column, position, key)
        side = int(position.shape[1] > 1)
        arrays = [column, position]
        if position.min() == CONSTANT:
            arrays.append(self._arranged(traced.values()))
        if any(array.shape[1 - side] > 1 for array in arrays):
            raise irregular()
        shape = np.broadcast_shapes(*(array.shape[2:] for array in arrays))
        operand = Operand((math.prod(shape), 1))
        flat = [
            np.broadcast_to(x, (*x.shape[:2], *shape)).reshape(-1, *operand.shape) for x in arrays
        ]
        operand.add(np.arange(self._trace.length), flat[0], flat[1], (*flat, None)[2])
        return Term(side, operand, self._rows(shape))

    def _pairs(self, column: Array, position: Array, key: Array) -> Any:
        swap = position.shape[1] > 1
        in_order = np.arange(self._trace.length)
        if column.shape[:2] != (1, 1) or not all(
            np.array_equal(each.ravel(), in_order) for each in (position, key)
        ):
            raise irregular()
        columns = np.broadcast_to(column[0, 0], self._heads).ravel()
        (node, _), *others = self._trace.nodes_of(columns)
        if others:
            raise Refusal("joins attention weights that were computed apart")
        return selected(node.formula, columns - node.first, swap)

    def head_numbers(self) -> Array:
        """The head of each element."""
        numbers = np.arange(self.heads).reshape(self._heads)[..., 0, 0]
        first, second = (side.labels(self._rank)[1] for side in self.sides)
        return np.asarray(np.expand_dims(numbers, self._axes) + first * self._heads[-1] + second)

    def record(self, formula: object) -> Labels:
        node = self._trace.add_node(self.heads, [], _no_row)
        node.formula = formula
        position, key = (side.labels(self._rank)[0] for side in self.sides)
        return Labels(node.first + self.head_numbers(), position, key)


def _no_row(*_: object) -> Any:
    raise irregular()


def grid_for(trace: Trace, shape: Sequence[int], inputs: Sequence[Traced]) -> Grid | None:
    """The grid of an elementwise op's result, if that has an element for each pair of positions."""
    for each in inputs:
        if each.labels.is_paired:
            return Grid.of(trace, shape, each.labels)
    positions: dict[int, Array | None] = {}
    for each in inputs:
        if (axis := time_axis(trace, each.labels.position)) is not None:
            positions[axis] = each.labels.position
    if len(positions) == 1:  # perhaps a padding mask, on meeting a causal one
        (axis,) = positions
        fed = {a for each in inputs for a in varying_axes(each.labels.column)}
        for each in inputs:
            if each.labels.is_constant and each.shape[axis] == trace.length:
                square = [a for a, n in enumerate(each.shape) if n == trace.length and a not in fed]
                positions = dict.fromkeys(square) | positions
    if len(positions) != 2:
        return None
    first, second = (Side.along(trace, a, shape[a], each) for a, each in sorted(positions.items()))
    return Grid(trace, shape, (first, second))


def term_of(trace: Trace, traced: Traced, side: Side) -> Operand:
    """`[batch, along the side, size]` as an operand `[batch * copies, size]`."""
    batch, _, size = traced.shape

    def arranged(array: Array) -> Array:
        array = np.moveaxis(side.split(array, 1), 1, 0)
        if array.shape[1:3] != (1, 1):
            array = np.broadcast_to(array, (len(array), batch, side.copies, array.shape[3]))
        return array.reshape(len(array), -1, array.shape[3])

    column, position, _ = traced.labels
    values = arranged(traced.values()) if position.min() == CONSTANT else None
    operand = Operand((batch * side.copies, size), largest=float(traced.tensor.abs().max()))
    operand.add(np.arange(trace.length), arranged(column), arranged(position), values)
    return operand
