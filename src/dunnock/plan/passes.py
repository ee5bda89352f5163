"""Passes: functions from a plan to a plan."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from dunnock.plan.evaluate import WithinRow, evaluate
from dunnock.plan.graph import Plan, Value, apply, constant
from dunnock.plan.ops import (
    Constant,
    Experts,
    Head,
    Instruction,
    Linear,
    Lookup,
    Map,
    Op,
    Reshape,
    Scan,
    Take,
    TopK,
    Vector,
    matrices_of,
)
from dunnock.plan.weights import Floats, Matrix

_LONGEST_MAP = 32


def optimise(plan: Plan) -> Plan:
    return fuse_maps(fuse_linears(fold(plan)))


def fold(plan: Plan) -> Plan:
    """Computes what does not depend on the token, and drops what changes nothing."""

    def rule(_: Value, value: Value) -> Value:
        op, operands = value.op, value.operands
        arrays = [each.op.array[None] for each in operands if isinstance(each.op, Constant)]
        if arrays and len(arrays) == len(operands):
            if isinstance(op, WithinRow) and not value.is_integer:  # a constant holds floats
                with np.errstate(all="ignore"):
                    return constant(np.broadcast_to(evaluate(value, arrays)[0], value.shape))
        elif isinstance(op, Take):
            return Value(Take(_as_range(op.indices)), operands, value.shape)
        elif isinstance(op, Map) and op.program == (Instruction("power", (0, 1)),):
            return _cheaper_power(value)
        elif isinstance(op, Map):
            scaled = op.program == (Instruction("multiply", (0, 1)),) and arrays
            if scaled and (arrays[0] == 1).all():
                other = next(each for each in operands if not isinstance(each.op, Constant))
                return other if other.shape == value.shape else value
        elif isinstance(op, Reshape) and operands[0].shape == value.shape:
            return operands[0]
        return value

    return plan.rewritten(rule)


def _as_range(indices: range | tuple[int, ...]) -> range | tuple[int, ...]:
    """Neighbouring elements need no copy."""
    run = range(indices[0], indices[0] + len(indices))
    return run if isinstance(indices, tuple) and indices == tuple(run) else indices


def _cheaper_power(value: Value) -> Value:
    """The exponents that PyTorch, too, spares a general power, which is twenty times slower."""
    x, exponent = value.operands
    if not isinstance(exponent.op, Constant) or exponent.size > 1 or x.shape != value.shape:
        return value
    root = apply("sqrt", x)
    forms = {1: x, 2: x * x, 3: x * x * x, 0.5: root}
    power = exponent.op.array.item()
    if abs(power) not in forms:
        return value
    return forms[power] if power > 0 else apply("divide", 1, forms[-power])


def routers(plan: Plan) -> set[Op]:
    """The linears whose results a top-k chooses among, perhaps after a softmax or the like."""
    pending = [value for value in plan.nested_values if isinstance(value.op, TopK)]
    seen = set(pending)
    while pending:
        if isinstance((value := pending.pop()).op, WithinRow):
            pending += set(value.operands) - seen
            seen.update(value.operands)
    return {value.op for value in seen if isinstance(value.op, Linear)}


def fuse_linears(plan: Plan) -> Plan:
    """Linears of one input become slices of one linear: one rounding and one wait, not three.

    No weight is ever stored twice, so matrices join only if they are used on just the same inputs.
    """
    uses: dict[Matrix, list[Value]] = defaultdict(list)
    for value in plan.nested_values:
        for matrix in matrices_of(value.op):
            uses[matrix].append(value)

    apart = routers(plan)  # they keep their precision when others are rounded
    groups: dict[Hashable, list[Floats]] = defaultdict(list)
    for matrix, values in uses.items():
        inputs = frozenset(value.operands[0] for value in values)
        plain = all(type(value.op) is Linear and value.op not in apart for value in values)
        if isinstance(matrix, Floats) and plain and len(inputs) == len(values):
            groups[inputs, matrix.dtype].append(matrix)

    places: dict[Value, tuple[Linear, int]] = {}
    for matrices in groups.values():
        if len(matrices) == 1:
            continue
        joined = Floats(tuple(part for matrix in matrices for part in matrix.parts))
        siblings = defaultdict(list)
        for value in (value for matrix in matrices for value in uses[matrix]):
            siblings[value.operands[0]].append(value)
        for values in siblings.values():
            whole, start = Linear(joined, _joined_bias(values)), 0
            for value in values:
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


def _joined_bias(linears: list[Value]) -> Vector | None:
    biases = [(each.op.bias, each.size) for each in linears if isinstance(each.op, Linear)]
    if all(bias is None for bias, _ in biases):
        return None
    return np.concatenate(
        [np.zeros(size, np.float32) if bias is None else bias for bias, size in biases]
    )


def fuse_maps(plan: Plan) -> Plan:
    """A map that feeds only one other map moves into it, so its result never leaves the cache."""
    readers = Counter(operand for value in plan.nested_values for operand in set(value.operands))
    bodies = [value.op.body for value in plan.nested_values if isinstance(value.op, Scan)]
    readers.update(output for each in (plan, *bodies) for output in each.outputs.values())

    def rule(original: Value, value: Value) -> Value:
        if not isinstance(value.op, Map):
            return value
        length = len(value.op.program)
        absorbed = set()
        for before, operand in zip(original.operands, value.operands, strict=True):
            alone = readers[before] == 1 and operand.shape == value.shape
            if alone and isinstance(operand.op, Map) and not operand.is_integer:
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


def with_matrices(plan: Plan, replacements: Mapping[Matrix, Matrix]) -> Plan:
    def rule(_: Value, value: Value) -> Value:
        op = value.op
        if isinstance(op, Head) and op.exact:
            exact = replacements[op.exact]
            assert isinstance(exact, Floats), "a second pass reads weights as stored"
            op = Head(replacements[op.matrix], op.bias, exact)
        elif isinstance(op, Linear):
            op = type(op)(replacements[op.matrix], op.bias)
        elif isinstance(op, Lookup):
            op = Lookup(replacements[op.matrix])
        elif isinstance(op, Experts):
            op = Experts(tuple(replacements[each] for each in op.matrices), op.biases)
        else:
            return value
        return Value(op, value.operands, value.shape)

    return plan.rewritten(rule)


def expose(plan: Plan, **values: Value) -> Plan:
    """The plan with these of its values as its outputs. It shares weights and cache layout."""
    return dataclasses.replace(plan, outputs=values)


def with_features(plan: Plan) -> Plan:
    """With the last hidden state as a further output, for a draft head."""
    assert plan.scorer is not None
    return expose(plan, **plan.outputs, features=plan.scorer.operands[0])
