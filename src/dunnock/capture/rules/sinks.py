"""Attention sinks: a constant that is joined to the scores, and cut off after their softmax."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dunnock.capture.formula import call
from dunnock.capture.recording.labels import CONSTANT, Array, Labels, compressed
from dunnock.capture.recording.pair_formulas import Normalised
from dunnock.capture.recording.pairs import Grid
from dunnock.capture.refusal import irregular
from dunnock.capture.rules.call import Call, WithSink, rewrite


def _standing_for(op: Call, joined: WithSink, shape: Sequence[int]) -> torch.Tensor:
    """It has no use but in a softmax."""
    result = op.refused(torch.Size(shape), joined.scores.dtype, irregular())
    op.with_sinks[result] = joined
    return result


@rewrite("cat")
def _joined(op: Call, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    if len(tensors) != 2 or dim % max(tensors[0].ndim, 1) != tensors[0].ndim - 1:
        return NotImplemented
    is_first = not op.is_labelled(tensors[0])
    scores, sink = tensors[::-1] if is_first else tensors
    if op.is_labelled(sink) or sink.shape[-1:] != (1,) or not op.shadows.read(scores).is_paired:
        return NotImplemented
    shape = *scores.shape[:-1], scores.shape[-1] + 1
    return _standing_for(op, WithSink(scores, sink, is_first), shape)


@rewrite("sub _to_copy")
def _no_matter_to_a_softmax(op: Call, x: torch.Tensor, offset: Any = 0, **_: object) -> Any:
    if x not in op.with_sinks or torch.as_tensor(offset).shape[-1:] not in ((), (1,)):
        return NotImplemented
    return _standing_for(op, op.with_sinks[x], x.shape)


def softmax_with_sink(op: Call, joined: WithSink) -> Labels:
    traced = op.traced(joined.scores)
    op.trace.require_unmarked(traced.labels)
    grid = Grid.of(op.trace, traced.shape, traced.labels)
    heads, sinks = np.broadcast_arrays(
        grid.head_numbers(), compressed(op.traced(joined.sink).values())
    )
    if heads.size != grid.heads:  # it changes with the position
        raise irregular()
    side, in_order = grid.side_on(joined.scores.ndim - 1), sinks.ravel()[heads.ravel().argsort()]
    scores = Normalised(grid.formula_of(traced), side, op.trace.site, in_order)

    def widened(array: Array) -> Array:
        widths = [(0, 0)] * (array.ndim - 1) + [(1, 0) if joined.is_first else (0, 1)]
        return array if array.shape[-1] == 1 else np.pad(array, widths, constant_values=CONSTANT)

    return grid.record(call("copy", scores)).each(widened)
