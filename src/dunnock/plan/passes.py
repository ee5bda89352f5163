"""Passes: functions from a plan to a plan."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from dunnock.plan.graph import Plan, Value, constant
from dunnock.plan.ops import Constant, Head, Instruction, Linear, Map, Reshape, Take
from dunnock.plan.weights import Floats

_LONGEST_MAP = 32


def optimise(plan: Plan) -> Plan:
    return fuse_maps(fuse_linears(fold(plan)))


def fold(plan: Plan) -> Plan:
    """Computes what does not depend on the token, and drops what changes nothing."""

    def rule(_: Value, value: Value) -> Value:
        op, operands = value.op, value.operands
        arrays = [each.op.array for each in operands if isinstance(each.op, Constant)]
        if isinstance(op, Map):
            if len(arrays) == len(operands):
                return constant(op.evaluate(arrays))
            scaled = op.program == (Instruction("multiply", (0, 1)),) and arrays
            if scaled and (arrays[0] == 1).all():
                other = next(each for each in operands if not isinstance(each.op, Constant))
                return other if other.shape == value.shape else value
        if isinstance(op, Reshape):
            if arrays:
                return constant(arrays[0].reshape(value.shape))
            if operands[0].shape == value.shape:
                return operands[0]
        return value

    return plan.rewritten(rule)


def fuse_linears(plan: Plan) -> Plan:
    """Linears of one input become slices of one linear: one rounding and one wait, not three."""
    groups: dict[Hashable, list[tuple[Value, Linear, Floats]]] = defaultdict(list)
    for value in plan.values:
        if type(op := value.op) is Linear and isinstance(op.matrix, Floats):
            groups[value.operands[0], op.matrix.dtype].append((value, op, op.matrix))

    places: dict[Value, tuple[Linear, int]] = {}
    for siblings in groups.values():
        if len(siblings) == 1:
            continue
        matrix = Floats(tuple(part for _, _, floats in siblings for part in floats.parts))
        bias = None
        if any(op.bias is not None for _, op, _ in siblings):
            bias = np.concatenate(
                [
                    np.zeros(value.shape, np.float32) if op.bias is None else op.bias
                    for value, op, _ in siblings
                ]
            )
        whole, start = Linear(matrix, bias), 0
        for value, _, _ in siblings:
            places[value] = whole, start
            start += value.size

    fused: dict[Linear, Value] = {}

    def rule(original: Value, value: Value) -> Value:
        if original not in places:
            return value
        op, start = places[original]
        whole = fused.setdefault(op, Value(op, value.operands, op.matrix.shape[:1]))
        return Value(Take(range(start, start + value.size)), (whole,), value.shape)

    return plan.rewritten(rule)


def fuse_maps(plan: Plan) -> Plan:
    """A map that feeds only one other map moves into it, so its result never leaves the cache."""
    readers = Counter(operand for value in plan.values for operand in set(value.operands))
    readers.update(plan.outputs.values())

    def rule(original: Value, value: Value) -> Value:
        if not isinstance(value.op, Map):
            return value
        length = len(value.op.program)
        absorbed = set()
        for before, operand in zip(original.operands, value.operands, strict=True):
            alone = readers[before] == 1 and operand.shape == value.shape
            if alone and isinstance(operand.op, Map):
                length += len(operand.op.program)
                if length <= _LONGEST_MAP:
                    absorbed.add(operand)
        return _inlined(value, absorbed) if absorbed else value

    return plan.rewritten(rule)


def _inlined(outer: Value, absorbed: set[Value]) -> Value:
    maps = [*dict.fromkeys(each for each in outer.operands if each in absorbed), outer]
    leaves = [each for value in maps for each in value.operands if each not in absorbed]
    operands = tuple(dict.fromkeys(leaves))
    numbers = {operand: number for number, operand in enumerate(operands)}
    program: list[Instruction] = []
    for value in maps:
        assert isinstance(value.op, Map)
        renumbered = [numbers[operand] for operand in value.operands]
        for function, arguments in value.op.program:
            renumbered.append(len(operands) + len(program))
            program.append(Instruction(function, tuple(renumbered[each] for each in arguments)))
        numbers[value] = renumbered[-1]
    return Value(Map(tuple(program)), operands, outer.shape)


def expose(plan: Plan, **values: Value) -> Plan:
    """The plan with these of its values as its outputs. It shares weights and cache layout."""
    return dataclasses.replace(plan, outputs=values)


def head_input(plan: Plan) -> Value:
    (value,) = (value for value in plan.values if isinstance(value.op, Head))
    return value.operands[0]
