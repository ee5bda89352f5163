"""A user's module to a plan, from one recorded run. `docs/capture.md` explains the method.

    recorder.py  runs the module, and hands each op that depends on the tokens to its rule
    rules/       what each PyTorch op does to labels
    recording/   labels, and the trace that they lead to
    building/    the trace to values of a plan
    fusion/      finds the families' ops among those values

The result is a conjecture until it has been verified against the module.
"""

import contextlib
import itertools
from dataclasses import dataclass

from dunnock.capture.building.builder import Builder
from dunnock.capture.building.lowering import lower
from dunnock.capture.chunks import chunk_lengths, chunks_of_one
from dunnock.capture.fusion import fuse
from dunnock.capture.recorder import Manner, PretenceError, count_ops, record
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
    compared: frozenset[int]  # numbers that the code tests for, and so may be special tokens


def capture(model: UserModel, context: int) -> Captured:
    """Tables and masks are recorded for `context` positions. Raises `Refusal`."""
    if model.stepper is not None:
        # Its state is of a fixed size, where a parallel `forward` would become attention.
        with contextlib.suppress(Refusal):
            return _in_any_pretence(model, context, by_steps=True)
    try:
        return _in_any_pretence(model, context, by_steps=False)
    except Refusal:
        if chunk_lengths(model.module):
            # Whatever goes wrong now, it is the module as written that the user should hear of.
            with contextlib.suppress(Exception), chunks_of_one(model.module):
                return _in_any_pretence(model, context, by_steps=False)
        raise


def _in_any_pretence(model: UserModel, context: int, *, by_steps: bool) -> Captured:
    try:
        return _capture(model, context, Manner(by_steps))
    except PretenceError:
        return _capture(model, context, Manner(by_steps, once_per_token=True))


def _capture(model: UserModel, context: int, manner: Manner) -> Captured:
    """A short run hides windows and long look-backs, but a long one of a loop is slow."""
    length = min(context, max(_SHORT, model.shortest))
    expected = count_ops(model, length, manner)
    trace = _recorded(model, length, manner, expected)
    if length == context:
        return _captured(trace)
    if trace.repeats:
        short = _captured(trace)
        if short.context is None and not short.attends:
            return short
        expected = expected * context // length
    return _captured(_recorded(model, context, manner, expected))


def _recorded(model: UserModel, length: int, manner: Manner, expected_ops: int) -> Trace:
    done = itertools.count(1)
    with Progress(f"Recording {length} tokens", expected_ops) as progress:
        return record(model, length, manner, lambda: progress.reach(min(next(done), expected_ops)))


def _captured(trace: Trace) -> Captured:
    builder = Builder(trace.length)
    logits = fuse(lower(trace, builder), builder)
    attends = any(isinstance(each.op, ops.Attention) for each in Plan({"logits": logits}).values)
    context = trace.length if builder.is_limited else None
    return Captured(logits, context, attends, frozenset(trace.compared))
