"""Scans, with all that does not depend on the state left outside, where it runs in parallel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dunnock.capture.building.builder import Builder
from dunnock.capture.recording.labels import Array
from dunnock.plan import Plan, Value, apply, ops
from dunnock.plan.graph import ancestry


@dataclass(frozen=True)
class History:
    """Some elements of a node, as they were at earlier positions."""

    indices: Array  # sorted
    at: Callable[[int], Array]  # a distance to the builder's numbers for them

    def find(self, indices: Array, distance: int) -> Array:
        return np.asarray(self.at(distance)[np.searchsorted(self.indices, indices)])


def scanned(builder: Builder, port: Value, state: Value, result: Value) -> Value:
    """`state` and `result` are computed from `port`, the state before, and any other values."""
    inside = {port: port}
    operands: dict[Value, Value] = {}

    def within(value: Value) -> Value:
        if value in inside or isinstance(value.op, ops.Constant):
            return inside.get(value, value)
        if value not in operands:
            operands[value] = Value(ops.Port(len(operands) + 1), (), value.shape)
        return apply("to_int", operands[value]) if value.is_integer else operands[value]

    for value in ancestry([state, result]):
        if any(operand in inside for operand in value.operands):
            inside[value] = Value(value.op, tuple(map(within, value.operands)), value.shape)
    outputs = {"state": within(state), "result": within(result)}
    fed = [builder.apply("to_float", each) if each.is_integer else each for each in operands]
    return Value(ops.Scan(Plan(outputs), 0), tuple(fed), result.shape)
