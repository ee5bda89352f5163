"""The plan's ops over values of any shape, each in its cheapest form."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np

from dunnock.capture.building.views import Views, digest
from dunnock.capture.recording.labels import Array, compressed
from dunnock.dtypes import BFLOAT16
from dunnock.plan import FUNCTIONS, Floats, Value, ops

_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_SHORT_AXIS = 8  # which is cheaper to sum slice by slice
_SMALLEST_LINEAR = 2048  # weights, below which several products are cheaper as one small matmul
_MOST_LINEARS = 64


def function_of(value: Value) -> str | None:
    """The function of a map that has just one, as all have until the plan is optimised."""
    return value.op.program[-1].function if isinstance(value.op, ops.Map) else None


def array_of(value: Value) -> Array | None:
    return value.op.array if isinstance(value.op, ops.Constant) else None


def _narrowest(array: Array) -> Array:
    """Weights that were saved in half precision, and widened to run, go back to it."""
    for rows in (array[:1], array):  # the first row nearly always settles it
        if (rows.view(np.uint32) & 0xFFFF).any():
            break
    else:
        return np.ascontiguousarray(array.view(np.uint32) >> 16, np.uint16).view(BFLOAT16)
    with np.errstate(over="ignore"):
        exact = all((rows.astype(np.float16) == rows).all() for rows in (array[:1], array))
    return np.ascontiguousarray(array, np.float16) if exact else array


class Builder(Views):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.is_limited = False  # whether something holds for only that many positions
        self._matrices: dict[Hashable, tuple[Array, Floats]] = {}

    def apply(self, function: str, *operands: Value) -> Value:
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        arrays = [array_of(each) for each in operands]
        if all(array is not None for array in arrays) and function != "to_int":
            with np.errstate(all="ignore"):
                return self.constant(FUNCTIONS[function](*arrays))
        if function == "where" and arrays[0] is not None:
            return self.gathered(np.where(arrays[0], *map(self.elements, operands[1:])))
        for kept, other in ((0, 1), (1, 0)):
            may_drop = function in _NEUTRAL and (other or function in ("add", "multiply"))
            if may_drop and np.all(arrays[other] == _NEUTRAL[function]):
                return self.broadcast(operands[kept], shape)
        program = (ops.Instruction(function, tuple(range(len(operands)))),)
        return self.make(ops.Map(program), operands, shape)

    def same_shape(self, op: ops.Op, value: Value) -> Value:
        return self.make(op, [value], value.shape)

    def token(self) -> Value:
        return self.apply("to_float", self.make(ops.Input("token"), (), ()))

    def position(self) -> Value:
        return self.apply("to_float", self.make(ops.Input("position"), (), ()))

    def integer(self, value: Value) -> Value:
        (source, _, indices), *others = self.sources(self.elements(value))
        if others or function_of(source) != "to_float":
            return self.apply("to_int", value)
        return self.gathered(
            self.elements(source.operands[0]).ravel()[indices].reshape(value.shape)
        )

    def matrix(self, array: Array) -> Floats:
        """The same for the same array, so that tied and looped weights stay one."""
        if id(array) not in self._matrices:
            self._matrices[id(array)] = array, Floats((_narrowest(array),))
        return self._matrices[id(array)][1]

    def by_position(self, rows: Array) -> Value:
        """`[positions, *shape]`, whose last row holds for any that are left out."""
        rows = compressed(rows)
        differs = (rows != rows[-1]).reshape(len(rows), -1).any(axis=1)
        if not differs.any():
            return self.constant(rows[0])
        steady = int(np.flatnonzero(differs)[-1]) + 1
        if 2 * steady < self.length:
            rows = rows[: steady + 1]
            index = self.apply("minimum", self.position(), self.constant(steady))
        else:
            self.is_limited = True
            rows, index = rows[np.minimum(np.arange(self.length), len(rows) - 1)], self.position()
        flat = np.ascontiguousarray(rows.reshape(len(rows), -1), np.float32)
        _, table = self._matrices.setdefault(digest(flat), (flat, Floats((flat,))))
        row = self.make(ops.Lookup(table), [self.integer(index)], flat.shape[1:])
        return self.reshape(row, rows.shape[1:])

    def lookups(self, table: Array, indices: Value) -> Value:
        op = ops.Lookup(self.matrix(table))
        each = [self.integer(self.gathered(np.array(x))) for x in self.elements(indices).ravel()]
        return self.join([self.make(op, [index], table.shape[1:]) for index in each])

    def linears(self, x: Value, matrices: Sequence[Array]) -> Value:
        """`[..., matrices, columns]` to the product with each. One matrix needs no such axis."""
        rows, columns = matrices[0].shape
        inputs = self.elements(x).reshape(-1, len(matrices), columns)
        count = len(inputs) * len(matrices)
        if count > 1 and (count > _MOST_LINEARS or rows * columns < _SMALLEST_LINEAR):
            product = self.matmul(self.gathered(inputs.swapaxes(0, 1)), self.constant(matrices))
            return self.gathered(self.elements(product).swapaxes(0, 1))
        return self.join(
            [
                self.make(ops.Linear(self.matrix(matrix)), [self.gathered(vector)], (rows,))
                for vectors in inputs
                for vector, matrix in zip(vectors, matrices, strict=True)
            ]
        )

    def matmul(self, a: Value, b: Value) -> Value:
        """`[..., m, k]` and `[..., n, k]` to `[..., m, n]`."""
        left, right = self.elements(a), self.elements(b)
        loop = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        (m, k), n = a.shape[-2:], b.shape[-2]
        if k == 1 or m == n == 1:
            terms = self.gathered(left[..., :, None, :]), self.gathered(right[..., None, :, :])
            return self.reduce("sum", self.apply("multiply", *terms))
        # Trailing loop axes that only `a` has are just more of its rows.
        batch = len(loop)
        while batch and right.shape[batch - 1] == 1:
            batch -= 1
        left = np.broadcast_to(left, (*loop, m, k)).reshape(math.prod(loop[:batch]), -1, k)
        right = np.broadcast_to(right, (*loop[:batch], *right.shape[batch:])).reshape(-1, n, k)
        transposed = n == 1 or right[0, 1, 0] - right[0, 0, 0] != 1
        operands = [
            self.gathered(left),
            self.gathered(right if transposed else right.swapaxes(1, 2)),
        ]
        product = self.make(ops.MatMul(bool(transposed)), operands, (*left.shape[:2], n))
        return self.reshape(product, (*loop, m, n))

    def reduce(self, function: Literal["sum", "max", "min"], x: Value) -> Value:
        elements = self.elements(x)
        *loop, length = x.shape
        flat = elements.reshape(-1, length)
        strided = length > 1 and len(flat) > 1 and flat[1, 0] - flat[0, 0] == 1
        if length == 1 or (length <= _SHORT_AXIS and (strided or len(flat) > _MOST_LINEARS)):
            slices = [self.gathered(np.array(elements[..., index])) for index in range(length)]
            return functools.reduce(functools.partial(self.apply, _COMBINE[function]), slices)
        if strided and function == "sum":
            ones = self.constant(np.ones((1, length)))
            return self.reshape(self.matmul(ones, self.gathered(flat)), loop)
        return self.make(ops.Reduce(function), [x], loop)

    def top_k(self, x: Value, k: int, *, largest: bool, indices: bool) -> Value:
        sign = self.constant(1 if largest else -1)
        groups = self.elements(self.apply("multiply", x, sign)).reshape(-1, x.shape[-1])
        best = [self.make(ops.TopK(indices), [self.gathered(group)], (k,)) for group in groups]
        if indices:
            return self.join([self.apply("to_float", each) for each in best])
        return self.apply("multiply", self.join(best), sign)

    def pick(self, x: Value, indices: Value) -> Value:
        """Along the last axis."""
        starts = np.arange(0, x.size, x.shape[-1]).reshape(*x.shape[:-1], 1)
        flat = self.integer(self.apply("add", indices, self.constant(starts)))
        return self.make(ops.Pick(), [x, flat], flat.shape)
