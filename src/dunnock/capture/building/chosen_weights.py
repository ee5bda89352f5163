"""Products with `weights[chosen]`, as experts, so that no matrix is copied for each token."""

import numpy as np

from dunnock.capture.building.builder import Builder
from dunnock.capture.recording.labels import Array
from dunnock.plan import Floats, Value, ops


def product(builder: Builder, a: Value, b: Value) -> Value:
    """`[..., m, k]` and `[..., n, k]` to `[..., m, n]`."""
    left, right = builder.elements(a), builder.elements(b)
    if (result := _by_experts(builder, left, right)) is not None:
        return builder.gathered(result)
    if (result := _by_experts(builder, right, left)) is not None:
        return builder.gathered(result.swapaxes(-1, -2))
    return builder.matmul(a, b)


def _by_experts(builder: Builder, inputs: Array, weights: Array) -> Array | None:
    if inputs.shape[-2] != 1 or weights.shape[-2] == 1:
        return None
    loop = np.broadcast_shapes(inputs.shape[:-2], weights.shape[:-2])
    shape = (*loop, *weights.shape[-2:])
    rows = np.broadcast_to(weights, shape).reshape(-1, shape[-1])
    vectors = np.broadcast_to(inputs, shape).reshape(rows.shape)
    sources = builder.sources(rows)
    lookup, _, layout = sources[0]
    if not isinstance(lookup.op, ops.Lookup) or not isinstance(table := lookup.op.matrix, Floats):
        return None
    if isinstance(lookup.operands[0].op, ops.Input):  # by token or position, so not a choice
        return None
    for source, own, indices in sources:
        same_table = isinstance(source.op, ops.Lookup) and source.op.matrix is table
        used = vectors[own[:, 0]]
        whole_rows = (own == own[:, :1]).all() and np.array_equal(indices, layout)
        if not same_table or not whole_rows or (used != used[0]).any():
            return None

    matrices = tuple(
        Floats((table.read(number, number + 1)[0, layout.reshape(-1, shape[-1])],))
        for number in range(table.shape[0])
    )
    choices = builder.join([builder.apply("to_float", x.operands[0]) for x, _, _ in sources])
    x = np.array([vectors[own[:, 0].argmax()] for _, own, _ in sources])
    operands = builder.gathered(x[0] if (x == x[0]).all() else x), builder.integer(choices)
    experts = Value(ops.Experts(matrices), operands, (len(sources), matrices[0].shape[0]))
    result = np.empty(len(rows), int)
    for (_, own, _), elements in zip(sources, builder.elements(experts), strict=True):
        result[own[:, 0]] = elements
    return result.reshape(*loop, 1, -1)
