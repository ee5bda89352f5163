"""Ops along an axis: sums, extremes, softmax, norms, top-k and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dunnock.capture.building.builder import Builder
from dunnock.capture.formula import call
from dunnock.capture.recording.attention import record_over_keys
from dunnock.capture.recording.labels import Labels, compressed
from dunnock.capture.recording.pair_formulas import Normalised
from dunnock.capture.recording.pairs import Grid, time_axis
from dunnock.capture.recording.rows import record_rows
from dunnock.capture.recording.trace import Build, Routing
from dunnock.capture.refusal import irregular
from dunnock.capture.rules import routing
from dunnock.capture.rules.call import Call, rewrite, rule
from dunnock.capture.rules.sinks import softmax_with_sink
from dunnock.plan import Value, ops

Dims = int | list[int] | None


def _axes(x: torch.Tensor, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _count(x: torch.Tensor, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, dims))


def _along(op: Call, x: torch.Tensor, dim: int, length: int, build: Build, key: object) -> Labels:
    """An op that turns the axis into one of this length."""
    traced = op.traced(x).with_last([dim % x.ndim])
    if traced.labels.is_paired:
        raise irregular()
    labels = record_rows(op.trace, [traced], [1], (length,), build, (op.name, key))
    return labels.each(lambda array: np.moveaxis(array, -1, dim))


@rewrite("sum")
def _counted(op: Call, x: torch.Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Any:
    if x.is_floating_point() or (routed := op.trace.routing) is None:
        return NotImplemented
    position = op.shadows.read(x).position
    # Experts may also serve a refused branch, such as a head that predicts further tokens.
    is_aside = op.trace.refusal_in(position) is not None and len(_axes(x, dim)) == x.ndim
    if time_axis(op.trace, position) not in _axes(x, dim) and not is_aside:
        return NotImplemented
    counts = torch.ones(x.shape, dtype=torch.long).sum(dim, keepdim)
    if counts.numel() == routed.experts:
        counts.fill_(op.trace.length * routed.k)
    return routing.tally(op, counts)


@rule("sum amax amin")
def _reduce(op: Call, x: torch.Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Labels:
    function: Any = op.name.removeprefix("a")
    axes, traced = _axes(x, dim), op.traced(x)
    if traced.labels.is_paired:
        kept = record_over_keys(op.trace, traced, axes, function)
        return kept if keepdim else kept.each(lambda array: array.squeeze(tuple(axes)))
    count = _count(x, dim)

    def build(builder: Builder, values: list[Value]) -> Value:
        loop = values[0].shape[: len(values[0].shape) - len(axes)]
        return builder.reduce(function, builder.reshape(values[0], (*loop, count)))

    labels = record_rows(op.trace, [traced.with_last(axes)], [len(axes)], (), build, op.name)
    return labels.each(lambda array: np.expand_dims(array, tuple(axes))) if keepdim else labels


@rewrite("mean")
def _mean(_: Call, x: torch.Tensor, dim: Dims = None, keepdim: bool = False, **__: Any) -> Any:
    return x.sum(dim, keepdim) / _count(x, dim)


@rewrite("any all")
def _any(op: Call, x: torch.Tensor, dim: Dims = None, keepdim: bool = False) -> torch.Tensor:
    if op.name == "any":
        return (x != 0).sum(dim, keepdim) > 0
    return (x == 0).sum(dim, keepdim) == 0


@rewrite("var std var_mean std_mean")
def _spread(
    op: Call, x: torch.Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    degrees = _count(x, dim) - (1 if correction is None else correction)
    centred = x - x.mean(dim, keepdim=True)
    spread = (centred * centred).sum(dim, keepdim) / degrees
    spread = spread.sqrt() if op.name.startswith("std") else spread
    return (spread, x.mean(dim, keepdim)) if op.name.endswith("mean") else spread


@rewrite("linalg_vector_norm norm")
def _norm(
    _: Call, x: torch.Tensor, order: Any = 2, dim: Dims = None, keepdim: bool = False, **__: Any
) -> Any:
    if order == math.inf:
        return x.abs().amax(_axes(x, dim), keepdim)
    order = 2 if order is None else order
    return ((x if order == 2 else x.abs()) ** order).sum(dim, keepdim) ** (1 / order)


@rewrite("logsumexp")
def _logsumexp(_: Call, x: torch.Tensor, dim: list[int], keepdim: bool = False) -> Any:
    return (x - x.amax(dim, True)).exp().sum(dim, keepdim).log() + x.amax(dim, keepdim)


@rewrite("_log_softmax")
def _log_softmax(_: Call, x: torch.Tensor, dim: int, *__: object) -> torch.Tensor:
    return x - x.logsumexp(dim, keepdim=True)


@rule("_softmax _safe_softmax")
def _softmax(op: Call, x: torch.Tensor, dim: int, *_: object) -> Labels:
    if x in op.with_sinks and dim % x.ndim == x.ndim - 1:
        return softmax_with_sink(op, op.with_sinks[x])
    traced = op.traced(x)
    if not traced.labels.is_paired:
        return _along(
            op, x, dim, x.shape[dim], lambda b, values: b.same_shape(ops.Softmax(), *values), ()
        )
    op.trace.require_unmarked(traced.labels)
    grid = Grid.of(op.trace, traced.shape, traced.labels)
    scores = Normalised(grid.formula_of(traced), grid.side_on(dim % x.ndim), op.trace.site)
    return grid.record(call("copy", scores))


@rewrite("layer_norm rms_norm")
def _with_gain(
    op: Call, x: torch.Tensor, shape: Sequence[int], gain: Any = None, *rest: Any
) -> Any:
    bias, rest = (rest[0], rest[1:]) if rest and op.name == "layer_norm" else (None, rest)
    if gain is None and bias is None and len(shape) == 1:
        return NotImplemented
    flat = x.flatten(-len(shape))
    unweighted = (None, None) if op.name == "layer_norm" else (None,)
    result = op.op(flat, flat.shape[-1:], *unweighted, *rest).view(x.shape)
    result = result if gain is None else result * gain
    return result if bias is None else result + bias


@rule("layer_norm")
def _layer_norm(op: Call, x: torch.Tensor, *settings: Any) -> Labels:
    return _normalise(op, x, True, settings[3] if len(settings) > 3 else 1e-5)


@rule("rms_norm")
def _rms_norm(op: Call, x: torch.Tensor, *settings: Any) -> Labels:
    given = len(settings) > 2 and settings[2] is not None
    return _normalise(op, x, False, settings[2] if given else torch.finfo(x.dtype).eps)


def _normalise(op: Call, x: torch.Tensor, centred: bool, epsilon: float) -> Labels:
    norm = ops.Norm(centred, epsilon)
    return _along(op, x, -1, x.shape[-1], lambda b, values: b.same_shape(norm, *values), epsilon)


@rule("topk")
def _top_k(
    op: Call, x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True
) -> tuple[Labels, ...]:
    op.trace.routing = Routing(x.shape[dim], k)

    def part(indices: bool) -> Labels:
        def build(builder: Builder, values: list[Value]) -> Value:
            return builder.top_k(values[0], k, largest=largest, indices=indices)

        return _along(op, x, dim, k, build, (k, largest, indices))

    return part(False), part(True)


@rewrite("sort")
def _sort(op: Call, x: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    if not descending and (by_expert := routing.sorted_by_expert(op, x)) is not NotImplemented:
        return by_expert
    return tuple(x.topk(x.shape[dim], dim, descending))


@rewrite("argmax argmin")
def _best_index(op: Call, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        x, dim = x.reshape(-1), 0
    index = x.topk(1, dim, op.name == "argmax").indices
    return index if keepdim else index.squeeze(dim)


@rewrite("max min")
def _extreme(op: Call, x: torch.Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, torch.Tensor):
        return NotImplemented
    value = getattr(x, f"a{op.name}")(_axes(x, dim), keepdim)
    return value if dim is None else (value, getattr(x, f"arg{op.name}")(dim, keepdim))


_RUNNING: dict[str, tuple[Callable[..., torch.Tensor], float]] = {
    "cumsum": (torch.add, 0.0),
    "cumprod": (torch.mul, 1.0),
    "logcumsumexp": (torch.logaddexp, -math.inf),
    "cummax": (torch.maximum, -math.inf),
    "prod": (torch.mul, 1.0),
}


@rewrite("cumsum cumprod logcumsumexp cummax prod")
def _running(op: Call, x: torch.Tensor, dim: int, keepdim: bool = False, **_: Any) -> Any:
    """A loop, which over positions becomes a scan like any other."""
    labels = op.shadows.read(x)
    if labels.is_paired:
        return NotImplemented
    within_row = compressed(labels.position).shape[dim] == 1
    if op.name == "cumsum" and within_row and x.is_floating_point():
        return (x.movedim(dim, -1) @ torch.ones(x.shape[dim], x.shape[dim]).triu()).movedim(-1, dim)
    combine, start = _RUNNING[op.name]
    steps = x.float().unbind(dim)
    totals = [torch.full(steps[0].shape, start)]
    for step in steps:
        totals.append(combine(totals[-1], step))
    if op.name == "prod":
        return totals[-1].unsqueeze(dim) if keepdim else totals[-1]
    result = torch.stack(totals[1:], dim).to(x.dtype if x.is_floating_point() else torch.long)
    return (result, op.refused(x.shape, torch.long, irregular())) if op.name == "cummax" else result
