"""The oracle: every op in plain NumPy, written to be read."""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.protocol import Outputs, Span
from dunnock.dtypes import to_float32
from dunnock.plan import PAGE_POSITIONS, Channel, Floats, Layout, Matrix, Plan, Ternary, Value, ops
from dunnock.plan.weights import rotate, unrotate

Array = NDArray[Any]
# Page number to, for each channel, keys and values of [positions, heads, size].
Cache = dict[int, list[tuple[Array, Array]]]


class _Rounded(NamedTuple):
    codes: Array
    scales: Array
    kept: Array
    kept_columns: tuple[int, ...]


class _Trits(NamedTuple):
    trits: Array
    scale: float


Weights = Array | _Rounded | _Trits


class NumpyBackend:
    name = description = "numpy"

    def __init__(self) -> None:
        self._weights: weakref.WeakKeyDictionary[Matrix, Weights] = weakref.WeakKeyDictionary()

    def compile(self, plan: Plan) -> Plan:
        for value in plan.values:
            for matrix in ops.matrices_of(value.op):
                if matrix not in self._weights:
                    self._weights[matrix] = _read_whole(matrix)
        return plan

    def new_cache(self, layout: Layout, pages: int) -> Cache:
        def blocks(channel: Channel) -> tuple[Array, Array]:
            heads, key_size, value_size, halves = channel
            dtype = np.float16 if halves else np.float32
            return (
                np.zeros((PAGE_POSITIONS, heads, key_size), dtype),
                np.zeros((PAGE_POSITIONS, heads, value_size), dtype),
            )

        return defaultdict(lambda: [blocks(channel) for channel in layout.channels])

    def copy_page(self, cache: Cache, source: int, target: int) -> None:
        cache[target] = [(keys.copy(), values.copy()) for keys, values in cache[source]]

    def run(self, program: Plan, cache: Cache, step: list[Span]) -> Outputs:
        with np.errstate(all="ignore"):  # a NaN is reported where logits are read
            results = [self._run_span(program, cache, span) for span in step]
        return {name: np.concatenate([each[name] for each in results]) for name in program.outputs}

    def _run_span(self, plan: Plan, cache: Cache, span: Span) -> dict[str, Array]:
        tokens, _, _, wanted, _ = span
        arrays: dict[Value, Array] = {}  # [rows, *shape]
        for value in plan.values:
            result = self._evaluate(value, [arrays[each] for each in value.operands], cache, span)
            arrays[value] = np.broadcast_to(result, (len(tokens), *value.shape))
        return {
            name: arrays[value][len(tokens) - wanted :].reshape(wanted, value.size)
            for name, value in plan.outputs.items()
        }

    def _evaluate(self, value: Value, operands: list[Array], cache: Cache, span: Span) -> Array:
        tokens, start, *_ = span
        rows = len(tokens)
        match op := value.op:
            case ops.Input():
                return np.array(tokens) if op.name == "token" else start + np.arange(rows)
            case ops.Constant():
                return op.array
            case ops.Lookup():
                return _lookup(self._weights[op.matrix], value.size, operands[0])
            case ops.Linear():
                product = _product(self._weights[op.matrix], operands[0])
                return product if op.bias is None else product + op.bias
            case ops.Map():
                rank = 1 + len(value.shape)  # new axes go after the rows
                return op.evaluate(
                    [np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in operands]
                )
            case ops.Norm():
                return _norm(op, operands[0])
            case ops.Experts():
                return self._experts(op, *operands)
            case ops.Softmax():
                return _softmax(operands[0])
            case ops.TopK():
                ranks = np.where(np.isnan(operands[0]), -np.inf, -operands[0])
                best = np.argsort(ranks, kind="stable")[:, : value.size]
                return best if op.indices else np.take_along_axis(operands[0], best, axis=1)
            case ops.Hash():
                mixed = np.bitwise_xor.reduce(np.stack(operands, axis=1) * op.multipliers, axis=1)
                return np.where(np.min(operands, axis=0) < 0, op.modulus, mixed % op.modulus)
            case ops.Shift():
                history = _through_cache(
                    operands[0].reshape(rows, 1, -1), cache, op.channel, 1, span
                )
                before = np.full((op.distance, 1, value.size), -value.is_integer)
                shifted = np.concatenate([before, history])[start : start + rows]
                return shifted.reshape(rows, *value.shape).astype(operands[0].dtype)
            case ops.Rope():
                return _rope(op, *operands)
            case ops.Attention():
                return _attention(op, operands, cache, span)
            case ops.Reshape():
                return operands[0].reshape(rows, *value.shape)
            case ops.Take():
                return operands[0].reshape(rows, -1)[:, op.indices].reshape(rows, *value.shape)
            case _:
                assert_never(op)

    def _experts(self, op: ops.Experts, x: Array, choices: Array) -> Array:
        inputs = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*choices.shape, x.shape[-1]))
        result = np.empty((*choices.shape, op.matrices[0].shape[0]), np.float32)
        for expert in np.unique(choices):
            product = _product(self._weights[op.matrices[expert]], inputs[choices == expert])
            result[choices == expert] = (
                product if op.biases is None else product + op.biases[expert]
            )
        return result


def _read_whole(matrix: Matrix) -> Weights:
    if isinstance(matrix, Floats):
        return to_float32(matrix.read(0, matrix.shape[0]))
    if isinstance(matrix, Ternary):
        return _Trits(matrix.read(0, matrix.shape[0]), matrix.scale)
    codes, scales, kept = matrix.read(0, matrix.shape[0])
    return _Rounded(codes, scales, to_float32(kept), matrix.kept_columns)


def _lookup(weights: Weights, columns: int, indices: Array) -> Array:
    assert not isinstance(weights, _Trits), "tables are never ternary"
    if not isinstance(weights, _Rounded):
        return np.asarray(weights[indices])
    rows: Array = unrotate(weights.codes[indices] * weights.scales[indices, None], columns)
    rows[:, weights.kept_columns] += weights.kept[indices]
    return rows


def _product(weights: Weights, x: Array) -> Array:
    if isinstance(weights, _Trits):
        largest = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-5)
        return np.asarray(
            np.rint(x / largest * 127) @ weights.trits.T * largest / 127 * weights.scale
        )
    if not isinstance(weights, _Rounded):
        return np.asarray(x @ weights.T)
    rest = x.copy()
    rest[:, weights.kept_columns] = 0
    rest = rotate(rest)
    # The coarsest rounding that the format allows, which is what AVX-512 does.
    unit = np.maximum(np.abs(rest).max(axis=1, keepdims=True), 1e-30) / 127
    product = np.rint(rest / unit) @ weights.codes.T * unit * weights.scales
    return np.asarray(product + x[:, weights.kept_columns] @ weights.kept.T)


def _norm(op: ops.Norm, x: Array) -> Array:
    if op.centred:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + op.epsilon)
    gain, bias = 1 if op.gain is None else op.gain, 0 if op.bias is None else op.bias
    return np.asarray(x * gain + bias)


def _rope(op: ops.Rope, x: Array, cos: Array, sin: Array) -> Array:
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if op.adjacent else (pairs, pairs + len(pairs))
    a, b, cos, sin = x[..., first], x[..., second], cos[:, None], sin[:, None]
    turned = x.copy()
    turned[..., first] = a * cos - b * sin
    turned[..., second] = a * sin + b * cos
    return turned


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _through_cache(rows: Array, cache: Cache, channel: int, port: int, span: Span) -> Array:
    """Stores a span's keys (port 0) or values, and gives all so far as [positions, heads, size]."""
    _, start, pages, _, _ = span
    blocks = [cache[page][channel][port] for page in pages]
    limit = 65504 if blocks[0].dtype == np.float16 else np.inf
    for position, row in enumerate(np.clip(rows, -limit, limit), start):
        blocks[position // PAGE_POSITIONS][position % PAGE_POSITIONS] = row
    return np.concatenate(blocks, dtype=np.float32)[: start + len(rows)]


def _attention(op: ops.Attention, operands: list[Array], cache: Cache, span: Span) -> Array:
    queries, *new = operands
    tokens, start, _, _, two_way = span
    positions = start + np.arange(len(tokens))
    group = queries.shape[1] // new[0].shape[1]
    keys, values = (  # [heads, positions, size]
        _through_cache(rows, cache, op.channel, port, span).repeat(group, axis=1).swapaxes(0, 1)
        for port, rows in enumerate(new)
    )
    key_positions = np.arange(positions[-1] + 1)
    seen = key_positions < np.maximum(positions + 1, two_way)[:, None]
    if op.window is not None:
        seen &= key_positions > positions[:, None] - op.window
    scores = np.where(seen, queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * op.scale, -np.inf)
    weights = _softmax(scores)
    # Row by row, because a weight of zero would not hide an unseen NaN.
    mixed = [weights[:, row : row + 1, own] @ values[:, own] for row, own in enumerate(seen)]
    return np.stack(mixed)[:, :, 0]
