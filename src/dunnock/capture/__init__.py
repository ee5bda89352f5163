"""A user's module to a plan, from one recorded run. `docs/capture.md` explains the method.

The result is a conjecture until it has been verified against the module.
"""

import itertools
from dataclasses import dataclass

from dunnock.capture.building.builder import Builder
from dunnock.capture.building.lowering import lower
from dunnock.capture.fusion import fuse
from dunnock.capture.recorder import record
from dunnock.capture.recording.trace import Trace
from dunnock.capture.refusal import Refusal
from dunnock.notices import Progress
from dunnock.plan import Plan, Value, ops
from dunnock.usercode.model import UserModel

__all__ = ["Captured", "Refusal", "capture"]

_SHORT = 29  # positions: a prime, so that no width is taken for the length


@dataclass(frozen=True)
class Captured:
    logits: Value
    context: int | None  # the most positions that its tables cover, if it has any
    attends: bool


def capture(model: UserModel, context: int) -> Captured:
    """Tables and masks are recorded for `context` positions. Raises `Refusal`."""
    if model.stepper is not None:
        # Its state is of a fixed size, where a parallel `forward` would become attention.
        try:
            return _capture(model, context, by_steps=True)
        except Refusal:
            pass
    return _capture(model, context, by_steps=False)


def _capture(model: UserModel, context: int, *, by_steps: bool) -> Captured:
    """A short run hides windows and long look-backs, but a long one of a loop is slow."""
    length = min(context, max(_SHORT, model.shortest))
    counter = itertools.count(1)
    trace = record(model, length, by_steps=by_steps, tick=lambda: next(counter))
    expected, loops = next(counter), trace.repeats > 0
    if length == context:
        return _captured(trace)
    if loops:
        short = _captured(trace)
        if short.context is None and not short.attends:
            return short
        expected = expected * context // length
    counter = itertools.count(1)
    with Progress("Capturing", expected) as progress:
        trace = record(
            model,
            context,
            by_steps=by_steps,
            tick=lambda: progress.reach(min(next(counter), expected)),
        )
    return _captured(trace)


def _captured(trace: Trace) -> Captured:
    builder = Builder(trace.length)
    logits = fuse(lower(trace, builder), builder)
    attends = any(isinstance(each.op, ops.Attention) for each in Plan({"logits": logits}).values)
    return Captured(logits, trace.length if builder.is_limited else None, attends)
