"""The oracle: every op in plain NumPy, written to be read."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.protocol import Masks, Outputs, Span
from dunnock.dtypes import to_float32
from dunnock.errors import OutsideTableError
from dunnock.plan import PAGE_POSITIONS, Channel, Floats, Layout, Matrix, Plan, Ternary, Value, ops
from dunnock.plan.evaluate import evaluate, softmax
from dunnock.plan.turning import Noise, turned
from dunnock.plan.weights import rotate, unrotate

Array = NDArray[Any]


class Cache(NamedTuple):
    # For each channel, keys and values of [positions, heads, size].
    pages: dict[int, list[tuple[Array, Array]]]
    slots: dict[int, list[Array]]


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
        for matrix in plan.matrices:
            if matrix not in self._weights:
                self._weights[matrix] = _read_whole(matrix)
        return plan

    def detached(self, plan: Plan) -> Plan:
        return plan

    def new_cache(self, layout: Layout, pages: int, slots: int = 0) -> Cache:
        def blocks(channel: Channel) -> tuple[Array, Array]:
            heads, key_size, value_size, halves = channel
            dtype = np.float16 if halves else np.float32
            return (
                np.zeros((PAGE_POSITIONS, heads, key_size), dtype),
                np.zeros((PAGE_POSITIONS, heads, value_size), dtype),
            )

        return Cache(
            defaultdict(lambda: [blocks(channel) for channel in layout.channels]),
            defaultdict(lambda: [np.zeros(size, np.float32) for size in layout.states]),
        )

    def copy_page(self, cache: Cache, source: int, target: int) -> None:
        cache.pages[target] = [(keys.copy(), values.copy()) for keys, values in cache.pages[source]]

    def copy_slot(self, cache: Cache, source: int, target: int) -> None:
        cache.slots[target] = [state.copy() for state in cache.slots[source]]

    def run(self, program: Plan, cache: Cache, step: list[Span], masks: Masks = ()) -> Outputs:
        return self.run_noised(program, cache, step, [None] * len(step), masks)

    def run_noised(
        self,
        program: Plan,
        cache: Cache,
        step: list[Span],
        noises: Sequence[Noise | None],
        masks: Masks = (),
    ) -> Outputs:
        if masks and len(masks) != sum(wanted for _, _, _, wanted, *_ in step):
            raise ValueError("each wanted row needs a mask, or None")
        if program.causal_only and any(two_way > 1 for *_, two_way, _ in step):
            raise ValueError("this plan cannot take a two-way prompt")
        outputs = []
        for span, noise in zip(step, noises, strict=True):
            tokens, _, _, wanted, *_ = span
            own, masks = masks[:wanted], masks[wanted:]
            with np.errstate(all="ignore"):  # a NaN is reported where logits are read
                outputs.append(self._outputs(program, cache, span, len(tokens), (), noise, own))
        return _wanted(step, outputs)

    def run_given(
        self, program: Plan, cache: Cache, step: list[Span], given: Sequence[Array]
    ) -> Outputs:
        """With `[tokens, width]` floats for each span."""
        return _wanted(
            step,
            [
                self._outputs(program, cache, span, len(floats), [floats])
                for span, floats in zip(step, given, strict=True)
            ],
        )

    def _outputs(
        self,
        plan: Plan,
        cache: Cache,
        span: Span,
        rows: int,
        ports: Sequence[Array] = (),  # of a body, or else what the plan is given
        noise: Noise | None = None,
        masks: Masks = (),  # of the last rows
    ) -> dict[str, Array]:
        arrays: dict[Value, Array] = {}  # [rows, *shape]
        for value in plan.values:
            if isinstance(value.op, ops.Port):
                result = ports[value.op.number].reshape(rows, *value.shape)
            elif isinstance(value.op, ops.Given):
                (result,) = ports
            elif isinstance(value.op, ops.Turn):
                result = turned(value.op, arrays[value.operands[0]], span[1], noise)
            else:
                operands = [arrays[each] for each in value.operands]
                result = self._evaluate(value, operands, cache, span)
                if isinstance(value.op, ops.Head) and value.op.exact:
                    exact = self._weights[value.op.exact]
                    result = _rescored(result, exact, value.op.bias, operands[0], masks)
            arrays[value] = np.broadcast_to(result, (rows, *value.shape))
        return {name: arrays[value] for name, value in plan.outputs.items()}

    def _evaluate(self, value: Value, operands: list[Array], cache: Cache, span: Span) -> Array:
        tokens, start, *_ = span
        rows = len(tokens)
        match op := value.op:
            case ops.Input():
                return np.array(tokens) if op.name == "token" else start + np.arange(rows)
            case ops.Lookup():
                indices = _checked(operands[0].ravel(), op.matrix.shape[0])
                return _lookup(self._weights[op.matrix], value.size, indices)
            case ops.Linear():
                product = _product(self._weights[op.matrix], operands[0])
                return product if op.bias is None else product + op.bias
            case ops.Experts():
                return self._experts(op, operands[0], _checked(operands[1], len(op.matrices)))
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
            case ops.Attention():
                return _attention(op, operands, cache, span)
            case ops.Scan():
                return self._scan(op, operands, cache, span).reshape(rows, *value.shape)
            case ops.Pick():
                return evaluate(value, [operands[0], _checked(operands[1], operands[0][0].size)])
            case _:
                return evaluate(value, operands)

    def _scan(self, op: ops.Scan, operands: list[Array], cache: Cache, span: Span) -> Array:
        tokens, start, *_, slot = span
        state = cache.slots[slot][op.state]
        if start == 0:
            state[:] = 0
        results = []
        for row in range(len(tokens)):
            ports = [state.copy(), *(operand[row] for operand in operands)]
            outputs = self._outputs(op.body, cache, span, 1, ports)
            state[:] = outputs["state"].ravel()
            results.append(outputs["result"])
        return np.concatenate(results)

    def _experts(self, op: ops.Experts, x: Array, choices: Array) -> Array:
        inputs = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*choices.shape, x.shape[-1]))
        result = np.empty((*choices.shape, op.matrices[0].shape[0]), np.float32)
        for expert in np.unique(choices):
            product = _product(self._weights[op.matrices[expert]], inputs[choices == expert])
            result[choices == expert] = (
                product if op.biases is None else product + op.biases[expert]
            )
        return result


def _checked(indices: Array, count: int) -> Array:
    """NumPy would count a negative index from the end."""
    if ((indices < 0) | (indices >= count)).any():
        raise OutsideTableError
    return indices


def _wanted(step: list[Span], outputs: list[dict[str, Array]]) -> Outputs:
    wanted_rows = defaultdict(list)
    for (tokens, _, _, wanted, *_), of_span in zip(step, outputs, strict=True):
        for name, rows in of_span.items():
            wanted_rows[name].append(rows.reshape(len(tokens), -1)[len(tokens) - wanted :])
    return {name: np.concatenate(rows) for name, rows in wanted_rows.items()}


def _read_whole(matrix: Matrix) -> Weights:
    if isinstance(matrix, Floats):
        return to_float32(matrix.read(0, matrix.shape[0]))
    if isinstance(matrix, Ternary):
        return _Trits(matrix.read(0, matrix.shape[0]), matrix.scale)
    rows = matrix.read(0, matrix.shape[0])
    return _Rounded(rows.codes, rows.scales, to_float32(rows.kept), matrix.kept_columns)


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


def _rescored(rough: Array, exact: Weights, bias: Array | None, x: Array, masks: Masks) -> Array:
    """A head's second pass. `masks` are those of the last rows."""
    assert isinstance(exact, np.ndarray), "a second pass reads weights as stored"
    logits = rough.copy()
    for row, mask in enumerate([*[None] * (len(x) - len(masks)), *masks]):
        order = np.argsort(-rough[row], kind="stable")
        ids = order[: ops.RESCORED]
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), count=len(order), bitorder="little")
            ids = np.union1d(ids, order[allowed[order] == 1][: ops.RESCORED])
        logits[row, ids] = exact[ids] @ x[row] + (0 if bias is None else bias[ids])
    return logits


def _through_cache(rows: Array, cache: Cache, channel: int, port: int, span: Span) -> Array:
    """Stores a span's keys (port 0) or values, and gives all so far as [positions, heads, size]."""
    _, start, pages, *_ = span
    blocks = [cache.pages[page][channel][port] for page in pages]
    limit = 65504 if blocks[0].dtype == np.float16 else np.inf
    for position, row in enumerate(np.clip(rows, -limit, limit), start):
        blocks[position // PAGE_POSITIONS][position % PAGE_POSITIONS] = row
    return np.concatenate(blocks, dtype=np.float32)[: start + len(rows)]


def _attention(op: ops.Attention, operands: list[Array], cache: Cache, span: Span) -> Array:
    queries, *new = operands
    tokens, start, _, _, two_way, _ = span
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
    weights = _scores(op, queries.swapaxes(0, 1), keys, positions)
    if op.scoring is None or op.scoring.softmax:
        sinks = None if op.scoring is None else op.scoring.sinks
        last = np.full((*weights.shape[:2], 1), -np.inf if sinks is None else sinks[:, None, None])
        weights = np.concatenate([np.where(seen, weights, -np.inf), last], 2, dtype=weights.dtype)
        weights = softmax(weights)[..., :-1]
    # Row by row, because a weight of zero would not hide an unseen NaN.
    mixed = [weights[:, row : row + 1, own] @ values[:, own] for row, own in enumerate(seen)]
    return np.stack(mixed)[:, :, 0]


def _scores(op: ops.Attention, queries: Array, keys: Array, positions: Array) -> Array:
    """`[heads, rows, keys]`, of `[heads, rows, size]` and `[heads, keys, size]`."""
    size = queries.shape[2] - (op.scoring.terms if op.scoring else 0)
    product: Array = queries[..., :size] @ keys[..., :size].swapaxes(1, 2) * op.scale
    if op.scoring is None:
        return product
    terms = range(size, queries.shape[2])
    operands = [product]
    operands += [queries[:, :, None, term] for term in terms]
    operands += [keys[:, None, :, term] for term in terms]
    for table in op.scoring.tables:
        if table.ndim == 2:
            distances = positions[:, None] - np.arange(keys.shape[1])
            operands.append(table[:, distances.clip(0, table.shape[1] - 1)])
        else:
            operands.append(table[:, _checked(positions, min(table.shape[1:])), : keys.shape[1]])
    return np.broadcast_to(op.scoring.map.evaluate(operands), product.shape)
