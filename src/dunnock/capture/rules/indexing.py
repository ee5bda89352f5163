"""Reading and writing by index: a copy if the index is constant, and else a lookup or a select."""

import math
from typing import Any

import numpy as np
import torch

from dunnock.capture.building.builder import Builder
from dunnock.capture.recording.labels import Labels
from dunnock.capture.recording.rows import record_rows
from dunnock.capture.refusal import Refusal
from dunnock.capture.rules import routing
from dunnock.capture.rules.call import Call, rewrite, rule
from dunnock.capture.rules.copies import moved
from dunnock.capture.rules.routing import Indices
from dunnock.plan import Value


@rewrite("embedding")
def _embedding(_: Call, table: torch.Tensor, ids: torch.Tensor, *__: object) -> torch.Tensor:
    return table[ids] if ids.ndim else table[ids[None]][0]


@rewrite("index_select")
def _index_select(_: Call, x: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    return torch.ops.aten.index(x, [None] * (dim % x.ndim) + [index.reshape(-1)])


@rewrite("index")
def _index_simplified(op: Call, x: torch.Tensor, indices: Indices) -> Any:
    if (plain := routing.without_masks(op, indices)) is not None:
        return op.op(x, plain)
    given = [index for index in indices if index is not None]
    if not any(map(op.is_labelled, given)):
        return NotImplemented
    if len(indices) == 1:
        return routing.unsorted(op, x, given[0]) if op.is_labelled(x) else NotImplemented
    labelled = [axis for axis, index in enumerate(given) if op.is_labelled(index)]
    if op.is_labelled(x) and len(given) == len(indices) and len(labelled) == 1:
        # As in `scores[arange(n), chosen]`.
        others = list(torch.broadcast_tensors(*given))
        chosen = others.pop(labelled[0])
        picked = x.movedim(labelled[0], -1)[tuple(each.reshape(-1) for each in others)]
        index = chosen.reshape(-1, *(1,) * (picked.ndim - 1)).expand(*picked.shape[:-1], 1)
        return picked.gather(-1, index).reshape(*chosen.shape, *x.shape[len(given) :])
    if len(given) == 1:
        axis = len(indices) - 1
        front = range(given[0].ndim)
        return x.movedim(axis, 0)[given[0]].movedim(tuple(front), tuple(a + axis for a in front))
    if len(given) == len(indices):
        strides = [math.prod(x.shape[axis + 1 : len(given)]) for axis in range(len(given))]
        flat = sum(index * stride for index, stride in zip(given, strides, strict=True))
        return x.flatten(0, len(given) - 1)[flat]
    return NotImplemented


@rule("index")
def _index(op: Call, x: torch.Tensor, indices: Indices) -> Labels:
    if not any(map(op.is_labelled, indices)):
        axes = _indexed_axes(indices)
        return moved(op, [x], axes, lambda labels: op.op(labels, indices))
    if op.is_labelled(x) or len(indices) > 1 or indices[0] is None:
        raise Refusal("picks rows by the tokens' own values")
    table = op.trace.constant(x.reshape(len(x), -1))

    def build(builder: Builder, values: list[Value]) -> Value:
        return builder.lookups(table, values[0])

    return record_rows(op.trace, [op.traced(indices[0])], [0], tuple(x.shape[1:]), build, id(table))


def _indexed_axes(indices: Indices) -> list[int]:
    axes: list[int] = []
    axis = 0
    for index in indices:
        covered = index.ndim if index is not None and index.dtype == torch.bool else 1
        axes += [] if index is None else range(axis, axis + covered)
        axis += covered
    return axes


@rule("gather")
def _gather(op: Call, x: torch.Tensor, dim: int, index: torch.Tensor, **_: object) -> Labels:
    if not op.is_labelled(index):
        return moved(op, [x], range(x.ndim), lambda labels: labels.gather(dim, index))
    dim %= x.ndim
    x = x[tuple(slice(None if a == dim else n) for a, n in enumerate(index.shape))]
    inputs = [op.traced(each).with_last([dim]) for each in (x, index)]
    labels = record_rows(
        op.trace, inputs, [1, 1], (index.shape[dim],), lambda b, values: b.pick(*values), "gather"
    )
    return labels.each(lambda array: np.moveaxis(array, -1, dim))


@rewrite("index_put")
def _put_simplified(
    op: Call, x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool = False
) -> Any:
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool
    if mask is not None and is_mask and values.numel() == 1 and all(x is None for x in skipped):
        mask = mask.reshape(*mask.shape, *(1,) * (x.ndim - len(skipped) - mask.ndim))
        return torch.where(mask, x + values if accumulate else values, x)
    if (plain := routing.without_masks(op, indices)) is not None:
        return op.op(x, plain, values, accumulate)
    if any(map(op.is_labelled, indices)):
        return NotImplemented
    guard = routing.guard_of(op, indices)
    if guard is None and not accumulate:
        return NotImplemented
    return routing.put_in_rounds(x, indices, values, guard, accumulate)


@rule("index_put")
def _put(op: Call, x: torch.Tensor, indices: Indices, values: torch.Tensor, *_: object) -> Labels:
    if any(map(op.is_labelled, indices)):
        raise Refusal("writes to places that depend on the tokens")
    if len(indices) == 1 and values.ndim == x.ndim and values.shape[1:] == x.shape[1:]:
        return moved(op, [x, values], [0], lambda a, b: op.op(a.contiguous(), indices, b))

    def put(target: torch.Tensor, source: torch.Tensor) -> Any:
        return op.op(target.contiguous(), indices, source)

    whole = [
        [torch.from_numpy(np.array(y)).expand(each.shape) for y in op.shadows.read(each)]
        for each in (x, values)
    ]
    return Labels(*(put(a, b).numpy() for a, b in zip(*whole, strict=True)))


@rewrite("index_add index_copy")
def _index_add(
    op: Call, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, alpha: float = 1
) -> torch.Tensor:
    source = source.movedim(dim, 0) if alpha == 1 else source.movedim(dim, 0) * alpha
    result = x.movedim(dim, 0).index_put((index,), source, op.name == "index_add")
    return result.movedim(0, dim).contiguous()


@rewrite("scatter_reduce")
def _scatter_sum(
    _: Call,
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    return x.scatter_add(dim, index, source) if reduce == "sum" and include_self else NotImplemented


@rewrite("scatter scatter_add")
def _scatter(op: Call, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any) -> torch.Tensor:
    dim %= x.ndim
    adds = op.name == "scatter_add"
    if isinstance(source, torch.Tensor):
        source = source[tuple(map(slice, index.shape))]
    else:
        source = torch.full(index.shape, source, dtype=x.dtype)
    if dim == 0 and not op.is_labelled(index) and index.shape[1:] == x.shape[1:]:
        rows = index.as_strided(index.shape[:1], index.stride()[:1])
        if (index.movedim(0, -1) == rows).all():
            return x.index_put((rows,), source, adds)
    places = torch.arange(x.shape[dim]).reshape(-1, *(1,) * (x.ndim - 1 - dim))
    for place, value in zip(index.split(1, dim), source.split(1, dim), strict=True):
        x = torch.where(place == places, x + value if adds else value, x)
    return x


@rewrite("one_hot")
def _one_hot(_: Call, x: torch.Tensor, classes: int = -1) -> Any:
    return NotImplemented if classes < 0 else (x[..., None] == torch.arange(classes)).long()
