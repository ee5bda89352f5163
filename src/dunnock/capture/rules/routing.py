"""Mixtures of experts: every expert is told that every token chose it.

`nonzero` answers with all indices, and a sort of the choices with all of them for each expert. The
true condition is kept as their guard. Writing through guarded indices becomes a select, so the
trace holds every expert and is right for any routing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dunnock.capture.recording.labels import distinct_positions, uniform
from dunnock.capture.refusal import Refusal
from dunnock.capture.rules.call import Call, rewrite

Indices = Sequence[torch.Tensor | None]


@rewrite("nonzero")
def _nonzero(op: Call, condition: torch.Tensor) -> Any:
    if not op.is_labelled(condition):
        return NotImplemented
    if op.trace.is_tally(op.shadows.read(condition)):
        return torch.ones(condition.shape).nonzero()
    chosen = condition != 0
    if (axis := _axis_of_ranks(op, chosen)) is None:
        indices = torch.ones(condition.shape).nonzero()
        op.guards.attach(indices, chosen.reshape(-1))
        return indices
    ranks = (chosen.movedim(axis, -1) * torch.arange(chosen.shape[axis])).sum(-1)
    columns = list(torch.ones(ranks.shape).nonzero().unbind(1))
    columns.insert(axis, ranks.reshape(-1))
    indices = torch.stack(columns, 1)
    op.guards.attach(indices, chosen.any(axis).reshape(-1))
    return indices


def _axis_of_ranks(op: Call, chosen: torch.Tensor) -> int | None:
    """The axis over a token's choices, if the code relies on an expert being there only once."""
    if not op.trace.once_per_token or op.trace.routing is None:
        return None
    position = op.shadows.read(chosen).position
    axes = [a for a, n in enumerate(chosen.shape) if n == op.trace.routing.k > position.shape[a]]
    return axes[-1] if axes else None


@rewrite("masked_select")
def _masked_select(_: Call, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


def _experts_among(op: Call, x: torch.Tensor) -> int:
    """How many experts there are, if these are the choices of all tokens, and else 0."""
    routing = op.trace.routing
    if routing is None or not op.is_labelled(x):
        return 0
    over_text = op.trace.spans_text(len(distinct_positions(op.shadows.read(x).position)))
    return routing.experts if over_text else 0


@rewrite("bincount")
def _bincount(op: Call, x: torch.Tensor, weights: object = None, minlength: int = 0) -> Any:
    if weights is not None or not (experts := _experts_among(op, x)):
        return NotImplemented
    return tally(op, torch.full((max(minlength, experts),), x.numel()))


@rewrite("histc")
def _histogram(op: Call, x: torch.Tensor, bins: int = 100, *_: object) -> Any:
    if bins != _experts_among(op, x):
        return NotImplemented
    return tally(op, torch.full((bins,), x.numel(), dtype=x.dtype))


@rewrite("_unique2")
def _unique(
    op: Call, x: torch.Tensor, _: bool = True, inverse: bool = False, __: bool = False
) -> Any:
    if x.is_floating_point() or inverse or not (experts := _experts_among(op, x)):
        return NotImplemented
    return torch.arange(experts), torch.zeros(0), tally(op, torch.full((experts,), x.numel()))


def tally(op: Call, counts: torch.Tensor) -> torch.Tensor:
    """How many tokens chose each expert, which code may use only to hand the tokens out."""
    op.shadows.write(counts, uniform(counts.ndim, op.trace.mark_tally()))
    return counts


def sorted_by_expert(op: Call, choices: torch.Tensor) -> Any:
    if choices.ndim != 1 or choices.is_floating_point():
        return NotImplemented
    count = len(choices)
    if op.guards.of(choices) is not None and (chosen := op.guards.sorted_choices) is not None:
        # A sort of the order itself, to undo it.
        places = torch.arange(len(chosen))
        return places, chosen * len(chosen) + places
    if not (experts := _experts_among(op, choices)):
        return NotImplemented
    numbers = torch.arange(experts).repeat_interleave(count)
    order = torch.arange(count).repeat(experts)
    is_chosen = (choices == torch.arange(experts)[:, None]).reshape(-1)
    op.guards.attach(order, is_chosen, runs=experts)
    op.guards.sorted_choices = choices
    return numbers, order


def _is_sorted_length(op: Call, length: int) -> bool:
    chosen, routing = op.guards.sorted_choices, op.trace.routing
    return chosen is not None and routing is not None and length == routing.experts * len(chosen)


@rewrite("index_put_ index_copy_ scatter_")
def _room_for_each_choice(op: Call, x: torch.Tensor, *arguments: Any, **_: object) -> Any:
    """A buffer that undoes a sort is made as long as what was sorted, which is now too long."""
    index = arguments[0][0] if op.name == "index_put_" else arguments[1]
    if index is not None and op.guards.of(index) is not None and _is_sorted_length(op, len(x)):
        assert op.guards.sorted_choices is not None
        shape = len(op.guards.sorted_choices), *x.shape[1:]
        torch.ops.aten.set_(x, torch.zeros(shape, dtype=x.dtype))
    return NotImplemented


def unsorted(op: Call, x: torch.Tensor, index: torch.Tensor) -> Any:
    """`x[index]`, where the index gives each choice's place among those that were sorted."""
    if index.ndim != 1 or not _is_sorted_length(op, len(x)):
        return NotImplemented
    each = x.unflatten(0, (-1, len(index)))  # [experts, choices, ...]
    assert op.guards.sorted_choices is not None
    expert = op.guards.sorted_choices.reshape(1, -1, *(1,) * (x.ndim - 1))
    return each.gather(0, expert.expand_as(each[:1]))[0]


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
    """Whether each place that the indices name is truly chosen, if they pretend."""
    for index in indices:
        if index is not None and (guard := op.guards.of(index)) is not None:
            if guard.entries is None:
                raise Refusal("rearranges the tokens that chose an expert")
            entries = guard.entries_of(index).reshape(-1)
            if not guard.covers_runs(entries):
                raise Refusal("uses only some of the tokens that chose an expert")
            return guard.is_chosen[torch.from_numpy(entries)]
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
