"""Plans to JSON and tensors, and back.

Matrices and ops are listed once for the whole file and named by number, so what is shared stays
shared, even between plans. An op comes after those of its body, and a value after its operands.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import Tensor
from dunnock.errors import shown
from dunnock.plan import FUNCTIONS, Matrix, Plan, Value
from dunnock.plan.ops import Instruction, Op
from dunnock.store.container import NewerError, entry_of
from dunnock.store.fields import numbered, require, tensor_of, typed, whole
from dunnock.store.forms import FORMS, NAMES, Field, Form, Kind, Later, Maybe, Several
from dunnock.store.matrices import Entries, read_matrix, write_matrix

_MOST_LISTED_INDICES = 16
_MOST_AXES = 16
_MOST_WEIGHTS_PER_BYTE = 32  # matrices may share tensors, but not without end


class PlanWriter:
    def __init__(self, entries: Entries) -> None:
        self.matrices: list[object] = []
        self.ops: list[object] = []
        self._entries = entries
        self._numbers: dict[Matrix | Op, int] = {}

    def plan(self, plan: Plan) -> dict[str, object]:
        numbers = {value: number for number, value in enumerate(plan.values)}
        return {
            "values": [
                [self._op(value.op), [numbers[each] for each in value.operands], value.shape]
                for value in plan.values
            ],
            "outputs": {name: numbers[value] for name, value in plan.outputs.items()},
            "half_cache": plan.half_cache,
        }

    def _op(self, op: Op) -> int:
        if op not in self._numbers:
            name = NAMES[type(op)]
            self.ops.append({"op": name, **self._field(FORMS[name], op)})
            self._numbers[op] = len(self.ops) - 1
        return self._numbers[op]

    def _matrix(self, matrix: Matrix) -> int:
        if matrix not in self._numbers:
            self._numbers[matrix] = len(self.matrices)
            self.matrices.append(write_matrix(matrix, self._entries))
        return self._numbers[matrix]

    def _field(self, field: Field, value: Any) -> Any:
        match field:
            case Form():
                members = zip(field.fields.items(), dataclasses.fields(value), strict=True)
                return {
                    name: self._field(kind, getattr(value, member.name))
                    for (name, kind), member in members
                    if not isinstance(kind, Later) or getattr(value, member.name) is not None
                }
            case Maybe() | Later():
                return None if value is None else self._field(field.field, value)
            case Several():
                return [self._field(field.field, each) for each in value]
            case Kind.FLAG:
                return bool(value)
            case Kind.NUMBER:
                return float(value)
            case Kind.WHOLE | Kind.LONG | Kind.TEXT | Kind.PROGRAM:
                return value
            case Kind.INDICES:
                if isinstance(value, range):
                    return {"start": value.start, "stop": value.stop, "step": value.step}
                if len(value) <= _MOST_LISTED_INDICES:
                    return value
                return self._entries.add(entry_of(np.array(value, np.int64)), value)
            case Kind.ARRAY:
                return self._entries.add_array(value)
            case Kind.MATRIX:
                return self._matrix(value)
            case Kind.PLAN:
                return self.plan(value)
            case _:
                assert_never(field)


class PlanReader:
    """It checks the type of everything. Whether the parts fit each other is for `checking`."""

    def __init__(self, matrices: object, ops: object, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._matrices = [read_matrix(record, tensors) for record in typed(matrices, list)]
        weights = sum(math.prod(matrix.shape) for matrix in self._matrices)
        size = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors.values())
        require(weights <= _MOST_WEIGHTS_PER_BYTE * size, "its matrices repeat its tensors")
        # However many ops name a tensor, it is read once.
        self._arrays: dict[str, NDArray[np.float32]] = {}
        self._listed: dict[str, tuple[int, ...]] = {}
        self._ops: list[Op] = []
        for record in typed(ops, list):
            fields = dict(typed(record, dict))
            if (name := typed(fields.pop("op"), str)) not in FORMS:
                raise NewerError(f"the op {shown(name)}")
            self._ops.append(self._field(FORMS[name], fields))

    def plan(self, record: Any) -> Plan:
        values: list[Value] = []
        for op, operands, shape in record["values"]:
            require(len(typed(shape, list)) <= _MOST_AXES, f"a value has over {_MOST_AXES} axes")
            values.append(
                Value(
                    numbered(self._ops, op),
                    tuple(numbered(values, each) for each in typed(operands, list)),
                    tuple(whole(length, 1) for length in shape),
                )
            )
        outputs = {name: numbered(values, n) for name, n in typed(record["outputs"], dict).items()}
        return Plan(outputs, typed(record["half_cache"], bool))

    def _field(self, field: Field, value: Any) -> Any:
        match field:
            case Form():
                if unknown := sorted(typed(value, dict).keys() - field.fields.keys()):
                    raise NewerError(f"the field {shown(unknown[0])} of an op")
                fields = field.fields.items()
                value = {name: None for name, kind in fields if isinstance(kind, Later)} | value
                return field.build(*(self._field(kind, value[name]) for name, kind in fields))
            case Maybe() | Later():
                return None if value is None else self._field(field.field, value)
            case Several():
                return tuple(self._field(field.field, each) for each in typed(value, list))
            case Kind.FLAG:
                return typed(value, bool)
            case Kind.NUMBER:
                return typed(value, float)
            case Kind.WHOLE:
                return whole(value)
            case Kind.LONG:
                return whole(value, 0, 1 << 63)
            case Kind.TEXT:
                return typed(value, str)
            case Kind.PROGRAM:
                return tuple(_instruction(*each) for each in typed(value, list))
            case Kind.INDICES:
                return self._indices(value)
            case Kind.ARRAY:
                if value not in self._arrays:
                    self._arrays[value] = tensor_of(self._tensors[value], [np.float32], None).read()
                return self._arrays[value]
            case Kind.MATRIX:
                return numbered(self._matrices, value)
            case Kind.PLAN:
                return self.plan(value)
            case _:
                assert_never(field)

    def _indices(self, value: Any) -> range | tuple[int, ...]:
        if isinstance(value, dict):
            return range(*(typed(value[name], int) for name in ("start", "stop", "step")))
        if isinstance(value, list):
            return tuple(map(whole, value))
        if value not in self._listed:
            indices = tensor_of(self._tensors[value], [np.int64], (None,)).read()
            require((indices >= 0).all(), "an index is negative")
            self._listed[value] = tuple(indices.tolist())
        return self._listed[value]


def _instruction(function: object, arguments: object) -> Instruction:
    if (name := typed(function, str)) not in FUNCTIONS:
        raise NewerError(f"the function {shown(name)}")
    return Instruction(name, tuple(map(whole, typed(arguments, list))))
