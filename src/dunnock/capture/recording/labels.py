"""What each element of a tensor is: which column of the trace, and at which position."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

CONSTANT = -1
"""The position of an element that does not depend on the tokens."""
REFUSED = 1 << 24
"""Positions from here up number refusals, so that taking the latest position passes them on."""


class Labels(NamedTuple):
    """Arrays that broadcast to the tensor. An axis along which one does not vary has length 1.

    That keeps the labels of `[heads, T, T]` attention scores at `heads + 2 T` numbers.
    """

    column: Array
    position: Array
    key: Array  # the second position of an element that belongs to a pair of them, or else -1

    def each(self, change: Callable[[Array], Array]) -> "Labels":
        return Labels(change(self.column), change(self.position), change(self.key))

    @property
    def is_constant(self) -> bool:
        return bool(self.position.max() == CONSTANT)

    @property
    def is_paired(self) -> bool:
        return bool(self.key.max() >= 0)


def uniform(rank: int, position: int = CONSTANT) -> Labels:
    nothing = np.full((1,) * rank, CONSTANT)
    return Labels(nothing, np.full((1,) * rank, position), nothing)


def single(column: Array, position: Array) -> Labels:
    return Labels(column, position, np.full((1,) * column.ndim, CONSTANT))


def compressed(array: Array, axes: tuple[int, ...] | None = None) -> Array:
    """With length 1 along each of these axes on which it does not vary."""
    for axis in range(array.ndim) if axes is None else axes:
        if array.shape[axis] > 1:
            before = (slice(None),) * axis
            first, last = array[*before, :1], array[*before, -1:]
            if array.strides[axis] == 0 or ((first == last).all() and (array == first).all()):
                array = first.copy()
    return array


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def varying_axes(array: Array) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(array.shape) if length > 1)


def distinct_positions(position: Array) -> Array:
    found = np.unique(position)
    return np.asarray(found[(found >= 0) & (found < REFUSED)])


class Traced(NamedTuple):
    """A tensor with its labels. Only the values of its constant elements matter."""

    labels: Labels
    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def values(self) -> Array:
        """As float32, with length 1 along the axes that were only expanded."""
        once = tuple(slice(None) if stride else slice(1) for stride in self.tensor.stride())
        return np.asarray(self.tensor.detach()[once].float().numpy())

    def permuted(self, order: list[int]) -> "Traced":
        return Traced(self.labels.each(lambda x: x.transpose(order)), self.tensor.permute(order))

    def with_last(self, axes: list[int]) -> "Traced":
        others = [axis for axis in range(self.tensor.ndim) if axis not in axes]
        return self.permuted(others + axes)

    def with_axis(self, axis: int) -> "Traced":
        labels = self.labels.each(lambda x: np.expand_dims(x, axis))
        return Traced(labels, self.tensor.unsqueeze(axis))

    def with_rank(self, rank: int) -> "Traced":
        if rank == self.tensor.ndim:
            return self
        tensor = self.tensor[(None,) * (rank - self.tensor.ndim)]
        return Traced(self.labels.each(lambda x: with_rank(x, rank)), tensor)
