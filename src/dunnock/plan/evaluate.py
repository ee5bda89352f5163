"""What the ops mean that stay within a row and hold no matrix, in plain NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dunnock.plan.ops as ops
from dunnock.plan.graph import Value

Array = NDArray[Any]

WithinRow = (
    ops.Constant
    | ops.Map
    | ops.Reduce
    | ops.MatMul
    | ops.Norm
    | ops.Softmax
    | ops.TopK
    | ops.Rope
    | ops.Reshape
    | ops.Take
    | ops.Concat
    | ops.Pick
)


def evaluate(value: Value, operands: Sequence[Array]) -> Array:
    """Operands are `[rows, *shape]`, and so is the result, but a constant has one row."""
    rows = len(operands[0]) if operands else 1
    match op := value.op:
        case ops.Constant():
            return op.array[None]
        case ops.Map():
            rank = 1 + len(value.shape)  # new axes go after the rows
            return op.evaluate(
                [np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in operands]
            )
        case ops.Reduce():
            return np.asarray(getattr(np, op.function)(operands[0], axis=-1))
        case ops.MatMul():
            a, b = operands
            return np.asarray(a @ (b.swapaxes(-1, -2) if op.transposed else b))
        case ops.Norm():
            return _norm(op, operands[0])
        case ops.Softmax():
            return softmax(operands[0])
        case ops.TopK():
            ranks = np.where(np.isnan(operands[0]), -np.inf, -operands[0])
            best = np.argsort(ranks, kind="stable")[:, : value.size]
            return best if op.indices else np.take_along_axis(operands[0], best, axis=1)
        case ops.Rope():
            return _rope(op, *operands)
        case ops.Reshape():
            flat = operands[0]
        case ops.Take():
            flat = operands[0].reshape(rows, -1)[:, op.indices]
        case ops.Concat():
            flat = np.concatenate([x.reshape(rows, -1) for x in operands], axis=1)
        case ops.Pick():
            source, indices = (x.reshape(rows, -1) for x in operands)
            flat = np.take_along_axis(source, indices, axis=1)
        case _:
            raise TypeError(f"{type(op).__name__} needs a back end")
    return flat.reshape(rows, *value.shape)


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _norm(op: ops.Norm, x: Array) -> Array:
    if op.centred:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + op.epsilon)
    gain, bias = 1 if op.gain is None else op.gain, 0 if op.bias is None else op.bias
    return np.asarray(x * gain + bias)


def _rope(op: ops.Rope, x: Array, cos: Array, sin: Array) -> Array:
    first, second = op.partners(cos.shape[1])
    a, b, cos, sin = x[..., first], x[..., second], cos[:, None], sin[:, None]
    turned = x.copy()
    turned[..., first] = a * cos - b * sin
    turned[..., second] = a * sin + b * cos
    return turned
