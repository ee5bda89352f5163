"""Ops that only move elements about. They are run on the labels themselves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from dunnock.capture.recording.labels import CONSTANT, Array, Labels, compressed
from dunnock.capture.rules.call import Call, rewrite, rule


def moved(
    op: Call,
    tensors: Sequence[torch.Tensor],
    axes: Iterable[int],
    move: Callable[..., torch.Tensor],
) -> Labels:
    """The labels after `move(*tensors)`, which leaves all but these axes alone."""
    touched = {axis % tensors[0].ndim for axis in axes}

    def component(*arrays: Array) -> Array:
        if all(array.size == 1 and array.item() == CONSTANT for array in arrays):
            return np.full((1,) * op.result.ndim, CONSTANT)
        shared = [max(lengths) for lengths in zip(*(x.shape for x in arrays), strict=True)]
        expanded = [
            torch.from_numpy(array.copy()).expand(
                [length if axis in touched else shared[axis] for axis, length in enumerate(x.shape)]
            )
            for array, x in zip(arrays, tensors, strict=True)
        ]
        return compressed(move(*expanded).numpy())

    return Labels(*map(component, *map(op.shadows.read, tensors)))


@rule("cat")
def _cat(op: Call, tensors: Sequence[torch.Tensor], dim: int = 0) -> Labels:
    return moved(op, [x for x in tensors if x.numel()], [dim], lambda *xs: torch.cat(xs, dim))


@rewrite("stack")
def _stack(_: Call, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("constant_pad_nd")
def _pad(op: Call, x: torch.Tensor, pad: Sequence[int], _: float = 0) -> Labels:
    axes = [-1 - index // 2 for index, length in enumerate(pad) if length]
    return moved(op, [x], axes, lambda labels: op.op(labels, pad, CONSTANT))


@rule("replication_pad1d reflection_pad1d replication_pad2d reflection_pad2d im2col")
def _on_floats_only(op: Call, x: torch.Tensor, *arguments: Any) -> Labels:
    """These pad with zeros, if with any constant."""
    return moved(op, [x], range(x.ndim), lambda y: op.op(y.double() + 1, *arguments).long() - 1)


@rule("flip")
def _flip(op: Call, x: torch.Tensor, dims: Sequence[int]) -> Labels:
    return moved(op, [x], dims, lambda labels: labels.flip(dims))


@rule("roll")
def _roll(op: Call, x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Labels:
    return moved(op, [x], dims or range(x.ndim), lambda labels: op.op(labels, shifts, dims))


@rule("repeat")
def _repeat(op: Call, x: torch.Tensor, repeats: Sequence[int]) -> Labels:
    def tiled(array: Array) -> Array:
        lengths = (1,) * (len(repeats) - x.ndim) + array.shape
        return np.tile(
            array, [n if length > 1 else 1 for n, length in zip(repeats, lengths, strict=True)]
        )

    return op.shadows.read(x).each(tiled)


@rewrite("slice_scatter select_scatter")
def _scattered(op: Call, x: torch.Tensor, source: torch.Tensor, *place: Any) -> torch.Tensor:
    result = x.clone()
    getattr(torch.ops.aten, op.name.removesuffix("_scatter"))(result, *place).copy_(source)
    return result
