"""Finds the families' ops in what was captured. What is not recognised stays as it is."""

import dataclasses
import itertools
from collections import Counter

import numpy as np

from dunnock.capture.building.builder import Builder, array_of, function_of
from dunnock.capture.fusion.experts import fuse_experts
from dunnock.capture.fusion.probing import Regions
from dunnock.capture.fusion.rope import as_rope
from dunnock.capture.recording.labels import compressed
from dunnock.plan import Plan, Value, ops
from dunnock.plan.evaluate import WithinRow


def fuse(logits: Value, builder: Builder) -> Value:
    plan = Plan({"logits": logits})
    plan = _absorb_constants(plan.rewritten(Regions(builder).fused))
    plan = plan.rewritten(lambda _, value: as_rope(builder, value) or _heads_joined(builder, value))
    return _numbered(_with_head(fuse_experts(plan, builder))).outputs["logits"]


def _absorb_constants(plan: Plan) -> Plan:
    """A constant factor becomes a norm's gain, and a constant term a norm's or a linear's bias."""
    readers = Counter(operand for value in plan.nested_values for operand in value.operands)

    def rule(original: Value, value: Value) -> Value:
        if (function := function_of(value)) not in ("add", "multiply"):
            return value
        for own, other in ((0, 1), (1, 0)):
            inner, array = value.operands[own], array_of(value.operands[other])
            op = inner.op
            if array is None or readers[original.operands[own]] > 1 or inner.shape != value.shape:
                continue
            array = compressed(
                np.broadcast_to(array, value.shape).reshape(-1, *value.shape[-1:]), (0,)
            )
            if not isinstance(op, ops.Norm | ops.Linear) or op.bias is not None or len(array) > 1:
                continue
            vector = np.array(array[0])
            if function == "add":
                return dataclasses.replace(inner, op=dataclasses.replace(op, bias=vector))
            if isinstance(op, ops.Norm) and op.gain is None:
                return dataclasses.replace(inner, op=dataclasses.replace(op, gain=vector))
        return value

    return plan.rewritten(rule)


def _heads_joined(builder: Builder, value: Value) -> Value:
    """Attentions that were written one head at a time, and are only joined, become one."""
    flat = [x.operands[0] if isinstance(x.op, ops.Reshape) else x for x in value.operands]
    first = flat[0].op if isinstance(value.op, ops.Concat) else None
    if not isinstance(first, ops.Attention) or first.scoring:
        return value
    forms = {
        (type(each.op), *vars(each.op).values(), *(operand.shape for operand in each.operands))
        for each in flat
    }
    if len(forms) > 1:
        return value
    ports = [builder.join(port, axis=0) for port in zip(*(x.operands for x in flat), strict=True)]
    whole = Value(first, tuple(ports), (ports[0].shape[0], ports[2].shape[1]))
    return whole.reshape(*value.shape)


def _with_head(plan: Plan) -> Plan:
    """The widest linear from which the logits follow within the row."""
    pending, seen = [plan.outputs["logits"]], set()
    while pending:
        value = pending.pop()
        if value not in seen and isinstance(value.op, WithinRow):
            pending += value.operands
        seen.add(value)
    linears = [value for value in plan.values if value in seen and isinstance(value.op, ops.Linear)]
    head = max(linears, key=lambda value: value.size, default=None)

    def rule(original: Value, value: Value) -> Value:
        if original is head and isinstance(op := value.op, ops.Linear):
            return dataclasses.replace(value, op=ops.Head(op.matrix, op.bias))
        return value

    return plan.rewritten(rule)


def _numbered(plan: Plan) -> Plan:
    """With a channel for each attention and each shifted value, and a state for each scan."""
    channels: dict[object, int] = {}
    states = itertools.count()

    def rule(original: Value, value: Value) -> Value:
        op = value.op
        if isinstance(op, ops.Attention | ops.Shift):
            owner = ("shift", value.operands[0]) if isinstance(op, ops.Shift) else original
            op = dataclasses.replace(op, channel=channels.setdefault(owner, len(channels)))
        elif isinstance(op, ops.Scan):
            op = ops.Scan(op.body, next(states))
        return dataclasses.replace(value, op=op)

    return plan.rewritten(rule)
