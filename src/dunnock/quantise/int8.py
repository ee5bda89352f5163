"""Plans at 8 bits.

The body goes first. The head follows, once a run of that body has shown which of its inputs are
huge: a few nearly constant columns, which would cost GPT-2 more than everything else together.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dunnock import _native
from dunnock.dtypes import name_of
from dunnock.isa import chosen_isa
from dunnock.plan import Floats, Int8, Matrix, Plan, Value, apply, constant, token
from dunnock.plan.graph import ancestry
from dunnock.plan.ops import (
    Attention,
    Experts,
    Head,
    Input,
    Linear,
    Lookup,
    Pick,
    Scan,
    Shift,
    matrices_of,
)
from dunnock.plan.passes import expose, routers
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
    A head within a scan cannot be probed, and is rounded as any other linear.
    """
    spared = routers(plan) | {head.op for head in _heads(plan)}

    def is_chosen(value: Value) -> bool:
        if isinstance(value.op, Linear):
            return value.op not in spared and value.size >= _FEWEST_ROWS
        return isinstance(value.op, Experts)

    plan = _with_rounded(plan, is_chosen, {})
    return dataclasses.replace(plan, half_cache=True)


def head_probe(plan: Plan, ids: Sequence[int]) -> Plan:
    """A plan that gives each head's input for `ids` when it is fed 0, 1, 2 and so on.

    Its embeddings hold just those rows, as the whole ones may be tied to the head, which has to
    wait. It has the plan's own layout.
    """
    index = token()
    chosen = apply("to_int", Value(Pick(), (constant(ids), index), ()))

    def rule(original: Value, value: Value) -> Value:
        op = value.op
        if isinstance(op, Input) and op.name == "token":
            return chosen
        if _is_embedding(original) and isinstance(op, Lookup) and isinstance(op.matrix, Floats):
            rows = np.concatenate([op.matrix.read(each, each + 1) for each in ids])
            return Value(Lookup(Floats((rows,))), (index,), value.shape)
        return value

    outputs = {f"head {number}": head.operands[0] for number, head in enumerate(_heads(plan))}
    reached = set(ancestry(outputs.values()))
    for number, value in enumerate(plan.values):
        if isinstance(value.op, Attention | Shift | Scan) and value not in reached:
            outputs[f"cached {number}"] = value
    return expose(plan, **outputs).rewritten(rule)


def round_head(plan: Plan, probed: Mapping[str, ArrayLike]) -> Plan:
    """The heads and the embeddings at 8 bits, given the outputs of `head_probe`."""
    heads = _heads(plan)
    kept = {}
    for number, head in enumerate(heads):
        sizes = np.abs(np.asarray(probed[f"head {number}"])).mean(axis=0)  # [width]
        (matrix,) = matrices_of(head.op)
        kept[matrix] = sorted(np.argsort(-sizes, kind="stable")[:KEPT_COLUMNS].tolist())
    chosen = {head.op for head in heads}
    # Where no product follows, as in a table of bigrams, the embedding holds the logits themselves.
    return _with_rounded(
        plan, lambda value: value.op in chosen or (bool(heads) and _is_embedding(value)), kept
    )


def _heads(plan: Plan) -> list[Value]:
    return [value for value in plan.values if isinstance(value.op, Head)]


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
