"""Whether what a plan from a file costs is in proportion to the weights that it comes with.

A few bytes of manifest can name a value of any size, or use one matrix any number of times.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dunnock.plan import Matrix, Plan, Value, ops
from dunnock.store.fields import require

# For one token: so many whatever the model, and so many more for each of its weights.
_FLOATS, _FLOATS_PER_WEIGHT = 1 << 20, 4
_PRODUCTS, _PRODUCTS_PER_WEIGHT = 1 << 24, 256
_MOST_CONSTANTS = 1 << 28  # as in native/require.h
_PADDING = 64  # at most, after a constant or a row of one


def check_costs(plan: Plan) -> None:
    """The plan's ops must be known to fit their operands."""
    matrices: set[Matrix] = set()
    arrays: dict[int, int] = {}
    floats = products = constants = 0
    for value in plan.nested_values:
        matrices.update(own := ops.matrices_of(value.op))
        for array in _arrays(value.op):
            arrays[id(array)] = array.size
            constants += array.size + _PADDING * (1 + len(own))
        floats += _floats(value)
        products += _products(value)
    weights = sum(math.prod(matrix.shape) for matrix in matrices) + sum(arrays.values())
    for count, unit, limit in (
        (floats, "floats", _FLOATS + _FLOATS_PER_WEIGHT * weights),
        (products, "multiplications", _PRODUCTS + _PRODUCTS_PER_WEIGHT * weights),
        (constants, "constants", min(_MOST_CONSTANTS, _PRODUCTS + _PRODUCTS_PER_WEIGHT * weights)),
    ):
        require(
            count <= limit,
            f"its plan takes {count:,} {unit} for one token, and the limit with {weights:,} "
            f"weights is {limit:,}",
        )


def _arrays(op: ops.Op) -> Iterator[NDArray[np.float32]]:
    scoring = op.scoring if isinstance(op, ops.Attention) else None
    fields = (*scoring.tables, scoring.sinks) if scoring else vars(op).values()
    return (each for each in fields if isinstance(each, np.ndarray))


def _floats(value: Value) -> int:
    if isinstance(value.op, ops.Reshape | ops.Port):
        return 0
    if isinstance(value.op, ops.Map):  # an operand may have to be stretched first
        return value.size * (len(value.operands) if len(value.shape) > 4 else 1)
    return value.size


def _products(value: Value) -> int:
    match value.op:
        case ops.Linear(matrix) | ops.Experts((matrix, *_)):
            return value.size * matrix.shape[1]
        case ops.MatMul():
            return value.size * value.operands[0].shape[-1]
        case ops.Map(program):
            return value.size * len(program)
        case ops.Reduce() | ops.TopK() | ops.Attention():  # of one key, in the last case
            return value.operands[0].size
    return 0
