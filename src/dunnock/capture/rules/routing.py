"""Mixtures of experts: every expert is told that every token chose it.

`nonzero` answers with all indices, and keeps the true condition as their guard. Writing through
guarded indices becomes a select, so the trace holds every expert and is right for any routing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dunnock.capture.recording.labels import uniform
from dunnock.capture.refusal import Refusal
from dunnock.capture.rules.call import Call, rewrite

Indices = Sequence[torch.Tensor | None]


@rewrite("nonzero")
def _nonzero(op: Call, condition: torch.Tensor) -> Any:
    if not op.is_labelled(condition):
        return NotImplemented
    indices = torch.ones(condition.shape).nonzero()
    if not op.trace.is_tally(op.shadows.read(condition)):
        op.guards[indices.untyped_storage()] = condition.reshape(-1) != 0
    return indices


@rewrite("masked_select")
def _masked_select(_: Call, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


@rewrite("bincount")
def _bincount(op: Call, x: torch.Tensor, weights: object = None, minlength: int = 0) -> Any:
    if weights is not None or not minlength or not op.trace.has_routed:
        return NotImplemented
    return tally(op, torch.ones(minlength, dtype=torch.long))


def tally(op: Call, ones: torch.Tensor) -> torch.Tensor:
    """Counts of the tokens that chose each expert, which code may test only to skip idle ones."""
    op.shadows.write(ones, uniform(ones.ndim, op.trace.mark_tally()))
    return ones


def without_masks(op: Call, indices: Indices) -> list[torch.Tensor | None] | None:
    """The same indices with each labelled mask made integers, if there is one."""
    masks = [op.is_labelled(x) and x is not None and x.dtype == torch.bool for x in indices]
    if not any(masks):
        return None
    plain: list[torch.Tensor | None] = []
    for index, is_mask in zip(indices, masks, strict=True):
        plain += index.nonzero().unbind(1) if is_mask and index is not None else [index]
    return plain


def guard_of(op: Call, indices: Indices) -> torch.Tensor | None:
    for index in indices:
        if index is not None and (guard := op.guards.get(index.untyped_storage())) is not None:
            if index.numel() != len(guard):
                raise Refusal("uses only some of the tokens that chose an expert")
            return guard
    return None


def put_in_rounds(
    x: torch.Tensor,
    indices: Indices,
    values: torch.Tensor,
    guard: torch.Tensor | None,
    accumulate: bool,
) -> torch.Tensor:
    """`index_put`, as copies and selects. Each round writes to a place at most once."""
    given = [index for index in indices if index is not None]
    if len(given) < len(indices):
        raise Refusal("writes through indices that skip an axis")
    rest = x.shape[len(given) :]
    numbered = torch.arange(x.shape[: len(given)].numel()).reshape(x.shape[: len(given)])
    places = numbered[tuple(given)]
    values = values.expand(*places.shape, *rest).reshape(-1, *rest)
    flat, targets = x.reshape(-1, *rest), np.array(places.reshape(-1).tolist())
    left = np.arange(len(targets))
    while len(left):
        _, firsts = np.unique(targets[left], return_index=True)
        now, at = torch.from_numpy(left[firsts]), torch.from_numpy(targets[left[firsts]])
        new = flat[at] + values[now] if accumulate else values[now]
        if guard is not None:
            new = torch.where(guard[now].reshape(-1, *(1,) * len(rest)), new, flat[at])
        flat = flat.index_put((at,), new)
        left = np.delete(left, firsts)
    return flat.reshape(x.shape)
