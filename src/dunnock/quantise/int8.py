"""Plans at 8 bits.

The body goes first. The head follows, once a run of that body has shown which of its inputs are
huge: a few nearly constant columns, which would cost GPT-2 more than everything else together.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dunnock import _native
from dunnock.dtypes import name_of
from dunnock.isa import chosen_isa
from dunnock.plan import Floats, Int8, Matrix, Plan, Value
from dunnock.plan.ops import Experts, Head, Input, Linear, Lookup, TopK
from dunnock.plan.passes import expose, head_input
from dunnock.plan.weights import Int8Rows, in_whole_blocks

KEPT_COLUMNS = 16
_FEWEST_ROWS = 32


def rounded(matrix: Floats, kept_columns: Sequence[int] = ()) -> Int8:
    """The matrix at 8 bits. Its rows are rounded when they are read."""
    isa = chosen_isa()
    kept_list = list(kept_columns)

    def read(start: int, stop: int) -> Int8Rows:
        rows = matrix.read(start, stop)
        kept = np.ascontiguousarray(rows[:, kept_list])
        if kept_list:
            rows = rows.copy()
            rows[:, kept_list] = 0
        codes = np.empty((len(rows), in_whole_blocks(rows.shape[1])), np.int8)
        scales = np.empty(len(rows), np.float32)
        isa.round_weights(_native.Format[name_of(rows.dtype)], rows.view(np.uint8), codes, scales)
        return Int8Rows(codes, scales, kept)

    return Int8(matrix.shape, read, tuple(kept_columns), matrix.dtype)


def round_body(plan: Plan) -> Plan:
    """Every product but the head at 8 bits, and the cache in float16.

    Routers and gates stay as stored: they are tiny, and one flipped choice changes a whole token.
    """
    routers = {value.operands[0].op for value in plan.values if isinstance(value.op, TopK)}

    def is_chosen(value: Value) -> bool:
        linear = type(value.op) is Linear and value.op not in routers and value.size >= _FEWEST_ROWS
        return linear or isinstance(value.op, Experts)

    plan = _with_rounded(plan, is_chosen, {})
    return dataclasses.replace(plan, half_cache=True)


def head_probe(plan: Plan, ids: Sequence[int]) -> Plan:
    """A plan that gives `head_input` for `ids` when it is fed 0, 1, 2 and so on.

    Its tables hold just those rows, as the whole ones may be tied to the head, which has to wait.
    """

    def rule(_: Value, value: Value) -> Value:
        if _is_embedding(value) and isinstance(op := value.op, Lookup):
            assert isinstance(op.matrix, Floats)
            rows = np.concatenate([op.matrix.read(token, token + 1) for token in ids])
            return dataclasses.replace(value, op=Lookup(Floats((rows,))))
        return value

    return expose(plan, head_input=head_input(plan)).rewritten(rule)


def round_head(plan: Plan, head_inputs: NDArray[np.float32]) -> Plan:
    """The head and the embeddings at 8 bits, given some inputs `[tokens, width]` of the head."""
    largest = np.argsort(-np.abs(head_inputs).mean(axis=0), kind="stable")[:KEPT_COLUMNS]
    heads = [value.op for value in plan.values if isinstance(value.op, Head)]
    kept = {head.matrix: sorted(largest.tolist()) for head in heads}
    return _with_rounded(
        plan, lambda value: isinstance(value.op, Head) or _is_embedding(value), kept
    )


def _is_embedding(value: Value) -> bool:
    if not isinstance(value.op, Lookup):
        return False
    index = value.operands[0].op
    return isinstance(index, Input) and index.name == "token"


def _with_rounded(
    plan: Plan, is_chosen: Callable[[Value], bool], kept: dict[Matrix, list[int]]
) -> Plan:
    done: dict[Floats, Int8] = {}  # so that tied matrices stay one

    def narrowed(matrix: Matrix) -> Matrix:
        if not isinstance(matrix, Floats):
            return matrix
        columns, kept_columns = matrix.shape[1], kept.get(matrix, [])
        # Very narrow rows would grow, as they are padded to a whole block.
        if in_whole_blocks(columns) >= (columns - len(kept_columns)) * matrix.dtype.itemsize:
            return matrix
        if matrix not in done:
            done[matrix] = rounded(matrix, kept_columns)
        return done[matrix]

    def rule(_: Value, value: Value) -> Value:
        op = value.op
        if isinstance(op, Experts) and is_chosen(value):
            op = dataclasses.replace(op, matrices=tuple(map(narrowed, op.matrices)))
        elif isinstance(op, Linear | Lookup) and is_chosen(value):
            op = dataclasses.replace(op, matrix=narrowed(op.matrix))
        return dataclasses.replace(value, op=op)

    return plan.rewritten(rule)
