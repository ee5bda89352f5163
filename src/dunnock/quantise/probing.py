"""A plan that gives the inputs of another plan's products, even of those within scans."""

import dataclasses
from collections.abc import Mapping

from dunnock.plan import Plan, Value, apply
from dunnock.plan.ops import Attention, Concat, Scan, Shift
from dunnock.plan.passes import expose


def probe(plan: Plan, wanted: Mapping[str, Value]) -> Plan:
    """Each wanted value as flat floats. It stops after the last, and so has a layout of its own."""
    outputs: dict[str, Value] = {}
    names: dict[Value, list[str]] = {}
    for name, value in wanted.items():
        names.setdefault(value, []).append(name)

    def rule(original: Value, value: Value) -> Value:
        if isinstance(original.op, Scan):
            inner = [each for each in original.op.body.values if each in names]
            value, *carried = _carrying(original.op, value, inner)
            for each, result in zip(inner, carried, strict=True):
                outputs.update(dict.fromkeys(names[each], result))
        outputs.update(dict.fromkeys(names.get(original, ()), _as_floats(value)))
        return value

    plan.rewritten(rule)  # a scan comes after its body, and so has the last word on its values
    return _renumbered(expose(plan, **outputs))


def _as_floats(value: Value) -> Value:
    return apply("to_float", value) if value.is_integer else value


def _carrying(op: Scan, scan: Value, inner: list[Value]) -> list[Value]:
    """The scan's own result, and then these values of its body, which leave as part of it."""
    if not inner:
        return [scan]
    parts = (op.body.outputs["result"], *map(_as_floats, inner))
    shape = (sum(part.size for part in parts),)
    body = Plan({**op.body.outputs, "result": Value(Concat(), parts, shape)})
    whole = Value(Scan(body, op.state), scan.operands, shape)
    results, start = [], 0
    for part in parts:
        results.append(whole[start : (start := start + part.size)])
    return [results[0].reshape(*scan.shape), *results[1:]]


def _renumbered(plan: Plan) -> Plan:
    """Without the gaps that dropped ops have left among the channels and the states."""
    channels: dict[int, int] = {}
    states: dict[int, int] = {}

    def rule(_: Value, value: Value) -> Value:
        op = value.op
        if isinstance(op, Attention | Shift):
            op = dataclasses.replace(op, channel=channels.setdefault(op.channel, len(channels)))
        elif isinstance(op, Scan):
            op = Scan(op.body, states.setdefault(op.state, len(states)))
        return dataclasses.replace(value, op=op)

    return plan.rewritten(rule)
