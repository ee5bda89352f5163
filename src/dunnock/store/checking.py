"""Whether a plan from a file keeps the rules of `plan.ops`, which back ends take for granted."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from dunnock.plan import FUNCTIONS, Floats, Int8, Matrix, Plan, Value, ops
from dunnock.store.costs import check_costs
from dunnock.store.fields import require
from dunnock.store.forms import NAMES

Shape = tuple[int, ...]

_MOST_ELEMENTS = 1 << 26
_MOST_POSITIONS = 1 << 24  # as in native/runner/step.cpp
_MOST_MAP_VALUES = 128  # as in native/runner/formula.h
_MOST_CHANNELS = 1 << 16  # as in native/cache.cpp
_LONGEST_CHAIN = 256  # of movers, which `is_integer` follows by recursion
_MOVERS = ops.Shift | ops.Reshape | ops.Take | ops.Pick | ops.Map  # these take either type


def check_plan(plan: Plan, context: int, vocabulary: int, given: Sequence[int] = ()) -> None:
    """Raises a ValueError that names the first fault. `given` has the size of its `Given` op."""
    require(context <= _MOST_POSITIONS, f"its context is {context:,}")
    _check_values(plan, context)
    check_costs(plan)
    sizes = [value.size for value in plan.values if isinstance(value.op, ops.Given)]
    require(sizes == list(given), "it takes other inputs than it should")
    require(not any(isinstance(v.op, ops.Port) for v in plan.values), "a port is outside a scan")
    layout = plan.layout  # which checks the numbers of the channels and states
    require(len(layout.channels) <= _MOST_CHANNELS, "its cache has too many channels")
    for value in plan.nested_values:
        if (length := _indexed_length(value)) is not None:
            needed = _length_needed(value.operands[-1], context, vocabulary)
            require(needed <= length, f"a table of {length} entries is indexed up to {needed}")


def _indexed_length(value: Value) -> int | None:
    match value.op:
        case ops.Lookup(matrix):
            return matrix.shape[0]
        case ops.Experts(matrices):
            return len(matrices)
        case ops.Pick():
            return value.operands[0].size
    return None


def _length_needed(indices: Value, context: int, vocabulary: int) -> int:
    """As far as the plan shows. Back ends check an index that a map computes."""
    while isinstance(indices.op, ops.Reshape):
        (indices,) = indices.operands
    match indices.op:
        case ops.Input(name):
            return context if name == "position" else vocabulary
        case ops.Hash(_, modulus):
            return modulus + any(isinstance(each.op, ops.Shift) for each in indices.operands)
        case ops.TopK():
            return indices.operands[0].size
    return 0


def _check_values(plan: Plan, context: int) -> None:
    chains: dict[Value, int] = {}
    for number, value in enumerate(plan.values):
        if value.operands and isinstance(value.op, _MOVERS) and not isinstance(value.op, ops.Map):
            chains[value] = 1 + chains.get(value.operands[0], 0)
            require(chains[value] <= _LONGEST_CHAIN, f"value {number} ends too long a run of views")
        try:
            sound = value.size <= _MOST_ELEMENTS and _has_types(value) and _fits(value, context)
        except (ValueError, IndexError):  # the wrong number of operands or of axes
            sound = False
        require(sound, f"value {number}, a {NAMES[type(value.op)]}, does not fit its operands")
    require(not any(value.is_integer for value in plan.outputs.values()), "an output is no float")


def _has_types(value: Value) -> bool:
    integers = [operand.is_integer for operand in value.operands]
    match value.op:
        case ops.Lookup() | ops.Hash():
            return all(integers)
        case ops.Experts():
            return integers == [False, True]
        case ops.Pick():
            return integers[1]
    return isinstance(value.op, _MOVERS) or not any(integers)


def _fits(value: Value, context: int) -> bool:
    shape, shapes = value.shape, [operand.shape for operand in value.operands]
    match op := value.op:
        case ops.Input():
            return op.name in ("token", "position") and not shapes and shape == ()
        case ops.Given():
            return not shapes and len(shape) == 1
        case ops.Constant():
            return not shapes and op.array.shape == shape
        case ops.Port():
            return not shapes
        case ops.Lookup():
            fits = (shapes, shape) == ([()], op.matrix.shape[1:])
            return fits and isinstance(op.matrix, Floats | Int8)
        case ops.Linear():
            rows, columns = op.matrix.shape
            exact = op.exact if isinstance(op, ops.Head) else None
            if exact and not (isinstance(exact, Floats) and exact.shape == op.matrix.shape):
                return False
            return (shapes, shape) == ([(columns,)], (rows,)) and _has_shape(op.bias, shape)
        case ops.Experts():
            x, (count,) = shapes
            rows, columns = op.matrices[0].shape
            return (
                len(set(map(_format, op.matrices))) == 1
                and not any(getattr(each, "kept_columns", ()) for each in op.matrices)
                and x in ((columns,), (count, columns))
                and shape == (count, rows)
                and _has_shape(op.biases, (len(op.matrices), rows))
            )
        case ops.Map():
            integers = [operand.is_integer for operand in value.operands]
            return _runs(op, integers) and np.broadcast_shapes(shape, *shapes) == shape
        case ops.Reduce():
            (x,) = shapes
            return op.function in ("sum", "max", "min") and x == (*shape, x[-1])
        case ops.MatMul():
            (batch, m, k), b = shapes
            n = shape[-1]
            return shape == (batch, m, n) and b == (batch, *((n, k) if op.transposed else (k, n)))
        case ops.Norm():
            last = (shape[-1],)
            return shapes == [shape] and _has_shape(op.gain, last) and _has_shape(op.bias, last)
        case ops.Softmax():
            return shapes == [shape] and shape != ()
        case ops.TopK():
            ((length,),), (count,) = shapes, shape
            return count <= length
        case ops.Hash():
            count = len(op.multipliers)
            fits = count > 0 and [shape, *shapes] == [()] * (1 + count)
            return fits and op.modulus > 0
        case ops.Rope():
            (heads, size), (pairs,), sines = shapes
            return shape == (heads, size) and sines == (pairs,) and 2 * pairs <= size
        case ops.Attention():
            return _attends(op, shapes, shape, context)
        case ops.Shift():
            return shapes == [shape] and 0 < op.distance < _MOST_ELEMENTS
        case ops.Scan():
            return _scans(op, shapes, shape, context)
        case ops.Reshape():
            (x,) = shapes
            return math.prod(x) == value.size
        case ops.Take():
            (x,) = shapes
            if len(op.indices) != value.size:
                return False
            ends = (op.indices[0], op.indices[-1]) if isinstance(op.indices, range) else op.indices
            return min(ends) >= 0 and max(ends) < math.prod(x)
        case ops.Concat():
            return sum(map(math.prod, shapes)) == value.size
        case ops.Pick():
            _, indices = shapes
            return indices == shape
        case ops.Turn():  # it has no stored form
            return False
        case _:
            assert_never(op)


def _has_shape(array: NDArray[np.float32] | None, shape: Shape) -> bool:
    return array is None or array.shape == shape


def _format(matrix: Matrix) -> object:
    return type(matrix), matrix.shape, getattr(matrix, "dtype", None)


@functools.cache
def _arity(name: str) -> int:
    if isinstance(function := FUNCTIONS[name], np.ufunc):
        return function.nin
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters)


def _runs(op: ops.Map, operands_are_integers: Sequence[bool]) -> bool:
    integers = list(operands_are_integers)
    for function, arguments in op.program:
        if [integers[each] for each in arguments] != [function == "to_float"] * _arity(function):
            return False
        integers.append(function == "to_int")
    return bool(op.program) and len(integers) <= _MOST_MAP_VALUES


def _attends(op: ops.Attention, shapes: Sequence[Shape], shape: Shape, context: int) -> bool:
    (heads, size), keys, (groups, value_size) = shapes
    if scoring := op.scoring:
        operands = 1 + 2 * scoring.terms + len(scoring.tables)
        if scoring.terms > size or not _runs(scoring.map, [False] * operands):
            return False
        if scoring.sinks is not None and scoring.sinks.shape != (heads,):
            return False
        for table in scoring.tables:
            by_distance = table.ndim == 2 and table.size > 0
            by_positions = table.ndim == 3 and min(table.shape[1:]) >= context
            if not (by_distance or by_positions) or len(table) not in (1, heads):
                return False
    fits = keys == (groups, size) and heads % groups == 0 and shape == (heads, value_size)
    return fits and op.window != 0


def _scans(op: ops.Scan, shapes: Sequence[Shape], shape: Shape, context: int) -> bool:
    body = op.body
    if body.outputs.keys() != {"result", "state"} or len(body.outputs["state"].shape) != 1:
        return False
    if any(isinstance(value.op, ops.NotInBodies) for value in body.values):
        return False
    if body.rescores:
        return False
    _check_values(body, context)
    sizes = [body.outputs["state"].size, *map(math.prod, shapes)]
    return body.outputs["result"].size == math.prod(shape) and all(
        value.size == sizes[value.op.number]
        for value in body.values
        if isinstance(value.op, ops.Port)
    )
