"""A name for a model's weights, which ties a draft head to them."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import Tensor
from dunnock.dtypes import to_float32
from dunnock.plan import Floats, Matrix, Plan, ops


def fingerprint(plan: Plan) -> str:
    """Of every gain and bias and one row of every matrix, in no order.

    Any training changes those, and reading them is quick enough to do at every load.
    """
    arrays: list[NDArray[Any] | None] = []
    for op in {value.op for value in plan.nested_values}:
        arrays += [row for matrix in ops.matrices_of(op) for row in _middle_rows(matrix)]
        if isinstance(op, ops.Norm):
            arrays.append(op.gain)
        if isinstance(op, ops.Norm | ops.Linear):
            arrays.append(op.bias)
        if isinstance(op, ops.Experts):
            arrays.append(op.biases)
    contents = sorted({each.tobytes() for each in arrays if each is not None})
    return hashlib.blake2b(b"".join(contents), digest_size=8).hexdigest()


def _middle_rows(matrix: Matrix) -> Iterator[NDArray[Any]]:
    if isinstance(matrix, Floats):
        for part in matrix.parts:
            rows = (isinstance(part, Tensor) and part.transpose_of) or part
            yield to_float32(rows[rows.shape[0] // 2 : rows.shape[0] // 2 + 1])
    else:
        row = matrix.read(matrix.shape[0] // 2, matrix.shape[0] // 2 + 1)
        yield row if isinstance(row, np.ndarray) else row[0]
