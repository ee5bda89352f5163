"""Sums over the keys, which make rows of pairs again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.capture.building.attention import attention
from dunnock.capture.building.builder import Builder
from dunnock.capture.recording.labels import Labels, Traced, single
from dunnock.capture.recording.pair_formulas import Term, operands_in, selected
from dunnock.capture.recording.pairs import Grid, Side, term_of
from dunnock.capture.recording.trace import Node, Trace
from dunnock.capture.refusal import Refusal, irregular
from dunnock.plan import Value


def record_attention(trace: Trace, weights: Traced, values: Traced) -> Labels:
    """`[batch, queries, keys]` and `[batch, size, keys]` to `[batch, queries, size]`."""
    trace.require_unmarked(weights.labels, values.labels)
    batch, size, keys = values.shape
    if keys != trace.length:
        raise irregular()
    key_side = Side.along(trace, 1, keys, None)
    if weights.labels.is_paired:
        grid = Grid.of(trace, weights.shape, weights.labels)
    else:
        queries = Side.along(trace, 1, weights.shape[1], None)
        grid = Grid(trace, weights.shape, (queries, Side(2, key_side.order)))
    rows = np.arange(grid.heads) * batch // grid.heads
    mixed = Term(1, term_of(trace, values.permuted([0, 2, 1]), key_side), rows)
    formula, position = _queries_first(grid, weights, key_axis=2)
    if position.shape[1] == 1:
        raise irregular()
    node = _attending(trace, formula, mixed, grid.heads, size)
    return single(node.first + grid.head_numbers() * size + np.arange(size), position)


def record_over_keys(trace: Trace, pairs: Traced, axes: Sequence[int], function: str) -> Labels:
    """A sum or an extreme along these axes, which are kept with length 1."""
    trace.require_unmarked(pairs.labels)
    grid = Grid.of(trace, pairs.shape, pairs.labels)
    if len(axes) != 1:
        raise irregular()
    formula, position = _queries_first(grid, pairs, axes[0])
    if function == "sum":
        node = _attending(trace, formula, None, grid.heads, 1)
        node.summed = formula
    else:
        node = trace.add_node(grid.heads, [], _no_extreme)
    return single(node.first + grid.head_numbers(), position)


def _queries_first(grid: Grid, pairs: Traced, key_axis: int) -> tuple[Any, Any]:
    """The formula with the keys on side 1, and the queries' positions."""
    key_side = grid.side_on(key_axis)
    formula = selected(grid.formula_of(pairs), np.arange(grid.heads), swap=key_side == 0)
    return formula, grid.sides[1 - key_side].labels(len(pairs.shape))[0]


def _attending(trace: Trace, weights: object, mixed: Term | None, heads: int, size: int) -> Node:
    operands = operands_in(weights) + ([] if mixed is None else [mixed.operand])

    def build(builder: Builder, values: list[Value]) -> Value:
        built = dict(zip(operands, values, strict=True))
        return attention(builder, weights, mixed, heads, built)

    node = trace.add_node(heads * size, operands, build)
    node.attends = True
    return node


def _no_extreme(*_: object) -> Any:
    raise Refusal("takes an extreme over the keys, other than for a softmax")
