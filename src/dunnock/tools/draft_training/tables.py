"""The parts of a model that its head starts from, as floats, whatever their format."""

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.native import NativeBackend
from dunnock.plan import Plan, Value, given, linear, lookup, ops, token

_CHUNK = 1 << 22  # floats


def output_rows(plan: Plan, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
    """`[tokens, width + 1]`: the output layer's weights for each, and then its bias."""
    op = plan.scorer and plan.scorer.op
    assert isinstance(op, ops.Head)
    matrix = op.exact or op.matrix
    rows, width = matrix.shape
    # Not every format can be looked up, but each can multiply the identity.
    product, identity = _Runner(linear(given(width), matrix)), np.eye(width, dtype=np.float32)
    step = max(_CHUNK // rows, 1)
    columns = [product.of(identity[at : at + step])[:, tokens] for at in range(0, width, step)]
    bias = np.zeros(rows, np.float32) if op.bias is None else op.bias
    return np.ascontiguousarray(np.vstack([*columns, bias[tokens]]).T)


def embeddings(plan: Plan) -> NDArray[np.float32]:
    """`[ids, width]`. A model with no table of tokens lends its output layer."""
    count = plan.outputs["logits"].size
    for value in plan.values:
        if isinstance(value.op, ops.Lookup) and _is_token(value.operands[0]):
            return _Runner(lookup(value.op.matrix, token())).of_ids(count)
    return np.ascontiguousarray(output_rows(plan, np.arange(count))[:, :-1])


def _is_token(value: Value) -> bool:
    return isinstance(value.op, ops.Input) and value.op.name == "token"


class _Runner:
    def __init__(self, value: Value) -> None:
        self._backend, plan = NativeBackend(), Plan({"rows": value})
        self._width = value.size
        self._loaded = self._backend.compile(plan), self._backend.new_cache(plan.layout, 0)

    def of(self, floats: NDArray[np.float32]) -> NDArray[np.float32]:
        span = [0] * len(floats), 0, list[int](), len(floats), 0, 0
        return np.asarray(self._backend.run_given(*self._loaded, [span], [floats])["rows"])

    def of_ids(self, count: int) -> NDArray[np.float32]:
        table = np.empty((count, self._width), np.float32)
        for start in range(0, count, step := max(_CHUNK // self._width, 1)):
            ids = list(range(count)[start : start + step])
            outputs = self._backend.run(*self._loaded, [(ids, 0, [], len(ids), 0, 0)])
            table[start : start + step] = outputs["rows"]
        return table
