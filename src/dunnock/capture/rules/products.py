"""Matrix products. Every spelling of one arrives here as `mm` or `bmm`."""

from typing import Any

import numpy as np
import torch

from dunnock.capture.building.builder import Builder
from dunnock.capture.building.chosen_weights import product
from dunnock.capture.formula import call
from dunnock.capture.recording.attention import record_attention
from dunnock.capture.recording.labels import Labels, Traced
from dunnock.capture.recording.pair_formulas import Product, Term
from dunnock.capture.recording.pairs import Grid, Side, term_of, time_axis
from dunnock.capture.recording.rows import record_rows
from dunnock.capture.recording.trace import Trace
from dunnock.capture.refusal import irregular
from dunnock.capture.rules.call import Call, rewrite, rule
from dunnock.plan import Value

_BATCH, _OUTER, _SUMMED = range(3)


@rewrite("addmm baddbmm addmv")
def _with_bias(
    _: Call, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    scaled = a @ b if alpha == 1 else a @ b * alpha
    return scaled + (bias if beta == 1 else bias * beta) if beta else scaled


@rewrite("mv dot")
def _with_vector(_: Call, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.reshape(-1, len(b)) @ b[:, None]).reshape(a.shape[:-1])


@rewrite("linalg_solve_triangular")
def _solved(
    _: Call, a: torch.Tensor, b: torch.Tensor, *, unitriangular: bool = False, **__: bool
) -> Any:
    """Only what is left of it in a chunk of one token."""
    if a.shape[-1] > 1:
        return NotImplemented
    return b / (torch.ones_like(a) if unitriangular else a)


@rule("mm bmm")
def _product(op: Call, a: torch.Tensor, b: torch.Tensor) -> Labels:
    labels = _contract(op.trace, op.traced(a).with_rank(3), op.traced(b.mT).with_rank(3))
    return labels if a.ndim == 3 else labels.each(lambda array: array[0])


def _contract(trace: Trace, a: Traced, b: Traced) -> Labels:
    """`[batch, m, k]` and `[batch, n, k]` to `[batch, m, n]`."""
    time_a, time_b = (time_axis(trace, each.labels.position) for each in (a, b))

    def weighs(weights: Traced, values: Traced, time: int | None) -> bool:
        if weights.labels.is_paired and values.labels.is_paired:
            raise irregular()
        return weights.labels.is_paired or (weights.labels.is_constant and time == _SUMMED)

    if weighs(a, b, time_b):
        return record_attention(trace, a, b)
    if weighs(b, a, time_a) or (a.labels.is_constant and not b.labels.is_constant):
        return _contract(trace, b, a).each(lambda array: array.swapaxes(1, 2))
    if time_a == time_b == _OUTER:
        return _scores(trace, a, b)
    if time_b == _OUTER:
        return _contract(trace, b, a).each(lambda array: array.swapaxes(1, 2))
    if b.labels.is_constant and (time_a != _BATCH or len(b.values()) == 1):
        return _linear(trace, a, b.tensor)

    def build(builder: Builder, values: list[Value]) -> Value:
        return product(builder, *values)

    if time_a != _OUTER:
        return record_rows(trace, [a, b], [2, 2], (a.shape[1], b.shape[1]), build, "matmul")
    labels = record_rows(
        trace, [a.with_axis(2), b.with_axis(1)], [2, 2], (1, b.shape[1]), build, "matmul"
    )
    return labels.each(lambda array: array[:, :, 0])


def _linear(trace: Trace, x: Traced, weights: torch.Tensor) -> Labels:
    shared = len(weights) == 1 or weights.stride(0) == 0
    matrices = [trace.constant(each) for each in (weights[:1] if shared else weights)]
    signature = tuple(map(id, matrices))

    def build(builder: Builder, values: list[Value]) -> Value:
        return builder.linears(values[0], matrices)

    if shared:
        return record_rows(trace, [x], [1], (weights.shape[1],), build, signature)
    labels = record_rows(
        trace, [x.permuted([1, 0, 2])], [2], tuple(weights.shape[:2]), build, signature
    )
    return labels.each(lambda array: array.swapaxes(0, 1))


def _scores(trace: Trace, a: Traced, b: Traced) -> Labels:
    trace.require_unmarked(a.labels, b.labels)
    first, second = (Side.along(trace, 1, x.shape[1], x.labels.position) for x in (a, b))
    grid = Grid(trace, (*a.shape[:2], b.shape[1]), (first, Side(2, second.order)))
    batch, own, other = np.indices((a.shape[0], first.copies, second.copies)).reshape(3, -1)
    terms = (
        Term(0, term_of(trace, a, first), batch * first.copies + own),
        Term(1, term_of(trace, b, second), batch * second.copies + other),
    )
    return grid.record(call("copy", Product(terms)))
