"""Values that are made once each, and rearrangements of them that never pile up.

Every element of every computed value has a number. Any mix of slices, transposes and joins is
then an array of such numbers, from which the cheapest equivalent is made.
"""

import bisect
import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from dunnock.capture.recording.labels import Array
from dunnock.plan import Value, ops

VIEWS = (ops.Reshape, ops.Take, ops.Concat)
_MOST_RUNS = 64


def digest(array: Array) -> Hashable:
    return array.shape, array.dtype, xxhash.xxh3_128_digest(np.ascontiguousarray(array).data)


class Views:
    def __init__(self) -> None:
        self._made: dict[object, Value] = {}
        self._elements: dict[Value, Array] = {}
        self._sources: list[Value] = []
        self._firsts = [0]  # of each source, and of the next

    def make(self, op: ops.Op, operands: Sequence[Value], shape: Sequence[int]) -> Value:
        settings = tuple(digest(x) if isinstance(x, np.ndarray) else x for x in vars(op).values())
        key = type(op), settings, tuple(operands), tuple(shape)
        if key not in self._made:
            self._made[key] = Value(op, tuple(operands), tuple(map(int, shape)))
        return self._made[key]

    def constant(self, array: ArrayLike) -> Value:
        with np.errstate(over="ignore"):
            values = np.array(array, np.float32, order="C")
        return self.make(ops.Constant(values), (), values.shape)

    def elements(self, value: Value) -> Array:
        """The number of each of its elements."""
        if value not in self._elements:
            if isinstance(value.op, VIEWS):
                flat = np.concatenate([self.elements(each).ravel() for each in value.operands])
                if isinstance(value.op, ops.Take):
                    flat = flat[np.array(value.op.indices)]
            else:
                flat = self._firsts[-1] + np.arange(value.size)
                self._sources.append(value)
                self._firsts.append(self._firsts[-1] + value.size)
            self._elements[value] = flat.reshape(value.shape)
        return self._elements[value]

    def sources(self, elements: Array) -> list[tuple[Value, Array, Array]]:
        """Each value that has some of them: a mask of which, and their flat indices within it."""
        found, left = [], np.ones(elements.shape, bool)
        while left.any():
            number = bisect.bisect_right(self._firsts, elements.flat[left.argmax()]) - 1
            first, end = self._firsts[number : number + 2]
            own = (elements >= first) & (elements < end)
            found.append((self._sources[number], own, elements[own] - first))
            left &= ~own
        return found

    def gathered(self, elements: Array) -> Value:
        flat = elements.ravel()
        sources = self.sources(flat)
        if len(sources) == 1:
            return self._shaped(self._taken(sources[0][0], sources[0][2]), elements.shape)
        owner = np.zeros(len(flat), int)
        for number, (_, own, _) in enumerate(sources):
            owner[own] = number
        edges = [0, *(np.flatnonzero(np.diff(owner)) + 1), len(flat)]
        if len(edges) <= max(_MOST_RUNS, len(sources)) + 1:
            runs = [self.gathered(flat[start:stop]) for start, stop in itertools.pairwise(edges)]
            return self._shaped(self._joined(runs), elements.shape)
        joined = self._joined([self._taken(source, indices) for source, _, indices in sources])
        places = owner.argsort(kind="stable").argsort()
        return self._shaped(self._taken(joined, places), elements.shape)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return self.gathered(self.elements(value).reshape(shape))

    def broadcast(self, value: Value, shape: Sequence[int]) -> Value:
        return self.gathered(np.broadcast_to(self.elements(value), shape))

    def join(self, values: Sequence[Value], axis: int | None = None) -> Value:
        """Flattened and end to end, if there is no axis."""
        return self.gathered(np.concatenate([self.elements(each) for each in values], axis))

    def _joined(self, parts: list[Value]) -> Value:
        arrays = [part.op.array for part in parts if isinstance(part.op, ops.Constant)]
        if len(arrays) == len(parts):
            return self.constant(np.concatenate(arrays, None))
        return self.make(ops.Concat(), parts, (sum(part.size for part in parts),))

    def _taken(self, source: Value, indices: Array) -> Value:
        if isinstance(source.op, ops.Constant):
            return self.constant(source.op.array.ravel()[indices])
        if (np.diff(indices) != 1).any():
            return self.make(ops.Take(tuple(indices.tolist())), [source], indices.shape)
        if len(indices) == source.size:
            return source
        return self.make(ops.Take(range(indices[0], indices[-1] + 1)), [source], indices.shape)

    def _shaped(self, value: Value, shape: tuple[int, ...]) -> Value:
        if isinstance(value.op, ops.Constant):
            return self.constant(value.op.array.reshape(shape))
        return value if value.shape == shape else self.make(ops.Reshape(), [value], shape)
