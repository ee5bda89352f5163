"""An op over tensors, recorded as an op over the rows that they hold for each position."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.capture.recording.labels import (
    CONSTANT,
    REFUSED,
    Array,
    Labels,
    Traced,
    compressed,
    distinct_positions,
    single,
    varying_axes,
)
from dunnock.capture.recording.trace import Build, Node, Operand, Trace
from dunnock.capture.refusal import leak


@dataclass(frozen=True)
class Rows:
    """Which elements of a tensor belong to each position."""

    axes: tuple[int, ...]  # those that run over positions
    order: Array  # [rows, copies]: indices into those axes, flattened
    positions: Array  # [rows]
    position: Array  # the label of every element, those in no row included

    def arranged(self, array: Array) -> Array:
        """To `[rows or 1, copies or 1, *the other axes]`."""
        count = len(self.axes)
        front = np.moveaxis(array, self.axes, range(count))
        rest = front.shape[count:]
        if math.prod(front.shape[:count]) == 1:
            return front.reshape(1, 1, *rest)
        lengths = [self.position.shape[axis] for axis in self.axes]
        flat = np.broadcast_to(front, (*lengths, *rest)).reshape(-1, *rest)
        return compressed(flat[self.order], (0, 1))

    def spread(self, array: Array) -> Array:
        """From `[copies or 1, *the other axes]` back to the tensor's own axes."""
        lengths = [1] * len(self.axes)
        if len(array) > 1:
            copy = np.zeros(self.position.size, int)
            copy[self.order] = np.arange(len(array))
            array, lengths = array[copy], [self.position.shape[axis] for axis in self.axes]
        array = array.reshape((*lengths, *array.shape[1:]))
        return np.moveaxis(array, range(len(lengths)), self.axes)


def find_rows(trace: Trace, position: Array) -> Rows | None:
    """None if the elements all belong to one position, as in a loop over positions."""
    if position.size == 1 or not trace.spans_text(len(distinct_positions(position))):
        return None
    if rows := _even_rows(position):
        return rows
    # Windows, where a row reads several positions. It belongs to the latest of them.
    axes = varying_axes(position)
    latest = [position.max(tuple(set(axes) - {axis}), keepdims=True) for axis in axes]
    position = max(latest, key=lambda each: len(distinct_positions(each)))
    if rows := _even_rows(position):
        return rows
    # Rows past the end repeat the last position. Cut off, as a padded convolution's are, they do
    # no harm. Where they are kept, every row has read ahead.
    flat = position.ravel()
    real = (flat >= 0) & (flat < REFUSED)
    lags = np.arange(flat.size) - flat
    stray = real & (lags != np.sort(lags[real])[real.sum() // 2])
    return _even_rows(np.where(stray, trace.mark(leak()), flat).reshape(position.shape))


def _even_rows(position: Array) -> Rows | None:
    flat = position.ravel()
    (real,) = np.nonzero((flat >= 0) & (flat < REFUSED))
    positions, counts = np.unique(flat[real], return_counts=True)
    if not len(real) or counts.min() != counts.max():
        return None
    order = real[np.argsort(flat[real], kind="stable")].reshape(len(positions), -1)
    return Rows(varying_axes(position), order, positions, position)


def record_rows(
    trace: Trace,
    inputs: Sequence[Traced],
    cores: Sequence[int],
    result_core: tuple[int, ...],
    build: Build,
    signature: Hashable,
) -> Labels:
    """Records an op that works on the last `cores` axes of its inputs, and loops over the rest.

    `build` gets a value for each input, `[*loop, *core]`, whose loop axes broadcast. Ops with equal
    signatures must have the same effect.
    """
    rank = max(each.tensor.ndim - core for each, core in zip(inputs, cores, strict=True))
    inputs = [each.with_rank(rank + core) for each, core in zip(inputs, cores, strict=True)]
    latest = functools.reduce(np.maximum, (_latest(trace, each, rank) for each in inputs))
    rows = find_rows(trace, latest)
    if rows is None:
        last = np.full((1,) * rank, latest.max())
        if not 0 <= last.item() < REFUSED:
            kept = latest.reshape(latest.shape + (1,) * len(result_core))
            marks = kept if ((kept < 0) | (kept >= REFUSED)).all() else kept.max(keepdims=True)
            return single(np.full((1,) * kept.ndim, CONSTANT), marks)
        rows = Rows((), np.zeros((1, 1), int), last.reshape(1), last)

    readings = [_Reading(each, rows, rank) for each in inputs]
    loop = np.broadcast_shapes(*(reading.loop for reading in readings))
    for reading in readings:
        reading.drop([axis for axis, length in enumerate(loop) if length == 1])
    size = math.prod(loop) * math.prod(result_core)
    shapes = tuple(reading.shape for reading in readings)

    def new_node() -> Node:
        return trace.add_node(size, [Operand(shape) for shape in shapes], build)

    if rows.axes:
        node = new_node()
    else:
        node = trace.node_in_loop(int(rows.positions[0]), (signature, shapes), new_node)
    for operand, reading in zip(node.operands, readings, strict=True):
        operand.add(rows.positions, reading.column, reading.position, reading.values)
    column = np.arange(node.first, node.first + size).reshape(loop + result_core)
    position = rows.position.reshape(rows.position.shape + (1,) * len(result_core))
    return single(rows.spread(column), position)


def _latest(trace: Trace, traced: Traced, rank: int) -> Array:
    """The latest position that each step of the loop reads."""
    position = traced.labels.position
    latest = position.max(axis=tuple(range(rank, position.ndim)))
    if latest.size < position.size and trace.spans_text(len(distinct_positions(position))):
        within_loop = trace.spans_text(len(distinct_positions(latest)))
        if not within_loop and latest.max() < REFUSED:
            raise leak()
    return np.asarray(latest)


class _Reading:
    """An input as `[rows or 1, *shape]`."""

    def __init__(self, traced: Traced, rows: Rows, rank: int) -> None:
        labels = traced.labels
        self.column, self.position = rows.arranged(labels.column), rows.arranged(labels.position)
        self.values = rows.arranged(traced.values()) if self.position.min() == CONSTANT else None
        arrays = [self.column, self.position] + ([] if self.values is None else [self.values])
        end = 2 + rank - len(rows.axes)
        self.loop = np.broadcast_shapes(*(array.shape[1:end] for array in arrays))
        self.shape = self.loop + traced.shape[rank:]

    def drop(self, axes: list[int]) -> None:
        after_rows = tuple(axis + 1 for axis in axes)
        self.shape = tuple(length for axis, length in enumerate(self.shape) if axis not in axes)
        self.column = self.column.squeeze(after_rows)
        self.position = self.position.squeeze(after_rows)
        self.values = None if self.values is None else self.values.squeeze(after_rows)
