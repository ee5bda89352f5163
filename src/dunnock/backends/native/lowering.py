"""A plan to a native program: where each value lives, and which rows need it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import assert_never

import numpy as np
from numpy.typing import ArrayLike

from dunnock import _native
from dunnock._native import Slot
from dunnock.backends.native.frame import Frame
from dunnock.plan import Floats, Int8, Matrix, Plan, Value, ops
from dunnock.plan.graph import ancestry


def lower(plan: Plan, isa: _native.Isa, packed: Mapping[Matrix, _native.Matrix]) -> _native.Program:
    return _Lowering(plan, isa, packed).program


def _view_offset(value: Value) -> int | None:
    """Where the value lies within its operand, if it needs no room of its own."""
    if isinstance(value.op, ops.Reshape):
        return 0
    if isinstance(value.op, ops.Take) and isinstance(indices := value.op.indices, range):
        return indices.start if indices.step == 1 else None
    return None


def _owner(value: Value) -> Value:
    while _view_offset(value) is not None:
        value = value.operands[0]
    return value


def _cached(value: Value) -> tuple[Value, ...]:
    """The operands that the value's op writes to the cache."""
    if isinstance(value.op, ops.Attention):
        return value.operands[1:]
    return value.operands if isinstance(value.op, ops.Shift) else ()


def _made_in_place(plan: Plan) -> dict[Value, Value]:
    """Linears that only an elementwise output reads, such as a head under a cap, and that output.

    They are written straight into it, which keeps a vocabulary's width out of every row's frame.
    """
    readers = Counter([*plan.outputs.values(), *(each for v in plan.values for each in v.operands)])
    places = {}
    for output in plan.outputs.values():
        if isinstance(output.op, ops.Map):
            linears = (each for each in output.operands if isinstance(each.op, ops.Linear))
            alone = [each for each in linears if readers[each] == 1 and each.size == output.size]
            places.update(dict.fromkeys(alone[:1], output))
    return places


def _resized(slot: Slot, width: int, skip: int = 0) -> Slot:
    return Slot(slot.space, slot.offset + skip, width)


def _in_whole_panels(width: int) -> int:
    return -(-width // _native.WIDEST_PANEL) * _native.WIDEST_PANEL


class _Lowering:
    def __init__(
        self, plan: Plan, isa: _native.Isa, packed: Mapping[Matrix, _native.Matrix]
    ) -> None:
        self.program = _native.Program(isa, _native.Layout(*plan.layout))
        self._isa = isa
        self._packed = packed
        self._frame = Frame()
        self._slots: dict[Value, Slot] = {}
        self._temporaries: list[Slot] = []  # of the op in hand
        self._wanted_only = False  # likewise

        # Only what reaches the cache matters in a row whose outputs nobody wants. That spares
        # most of a prompt the head and nearly all of the last layer.
        for_every_row = set(ancestry(port for value in plan.values for port in _cached(value)))
        outputs: dict[Value, list[Slot]] = defaultdict(list)
        for name, value in plan.outputs.items():
            outputs[value].append(self.program.output(name, value.size))
        in_place = _made_in_place(plan)
        last_reader = {_owner(each): value for value in plan.values for each in value.operands}

        for value in plan.values:
            self._wanted_only = value not in for_every_row
            copies = outputs.get(value, [])
            if (offset := _view_offset(value)) is not None:
                self._slots[value] = _resized(self._slot(value.operands[0]), value.size, offset)
            elif not isinstance(value.op, ops.Constant):
                if self._wanted_only and copies:
                    self._slots[value] = copies.pop()
                elif self._wanted_only and value in in_place:
                    self._slots[value] = outputs[in_place[value]][-1]
                else:
                    self._slots[value] = self._allocate(value)
                self._emit(value, self._slots[value])
            for copy in copies:
                self.program.map([self._slot(value)], [(_native.Function.copy, 0, 0)], copy, True)

            owners = {_owner(each) for each in value.operands}
            dead = [each for each in owners if last_reader[each] is value and each in self._slots]
            for slot in [*self._temporaries, *(self._slots[each] for each in dead)]:
                self._frame.free(slot)
            self._temporaries.clear()

    def _allocate(self, value: Value) -> Slot:
        padded = _in_whole_panels(value.size) if isinstance(value.op, ops.Linear) else value.size
        return _resized(self._frame.allocate(padded), value.size)

    def _temporary(self, width: int) -> Slot:
        self._temporaries.append(self._frame.allocate(width))
        return self._temporaries[-1]

    def _constant(self, array: ArrayLike) -> Slot:
        return self.program.constant(np.ascontiguousarray(array, np.float32).ravel())

    def _optional(self, array: ArrayLike | None) -> Slot | None:
        return None if array is None else self._constant(array)

    def _slot(self, value: Value) -> Slot:
        if value not in self._slots and isinstance(value.op, ops.Constant):
            self._slots[value] = self._constant(value.op.array)
        return self._slots[value]

    def _gathered(self, source: Slot, indices: Sequence[int]) -> Slot:
        result = self._temporary(len(indices))
        self.program.gather(source, indices, result, self._wanted_only)
        return result

    def _broadcast(self, value: Value, shape: tuple[int, ...]) -> Slot:
        """The kernels broadcast single numbers only."""
        spread = np.broadcast_to(np.arange(value.size).reshape(value.shape), shape).ravel()
        if value.size in (1, spread.size):
            return self._slot(value)
        if isinstance(value.op, ops.Constant):
            return self._constant(value.op.array.ravel()[spread])
        return self._gathered(self._slot(value), spread.tolist())

    def _emit(self, value: Value, output: Slot) -> None:
        program, wanted_only, op = self.program, self._wanted_only, value.op
        if isinstance(op, ops.Map):
            operands = [self._broadcast(each, value.shape) for each in value.operands]
        else:
            operands = [self._slot(each) for each in value.operands]
        match op:
            case ops.Input():
                program.input(_native.Source[op.name], output, wanted_only)
            case ops.Lookup():
                program.lookup(self._packed[op.matrix], operands[0], output, wanted_only)
            case ops.Linear():
                self._emit_linear(op, operands[0], output)
            case ops.Map():
                code = [(_native.Function[name], args[0], args[-1]) for name, args in op.program]
                program.map(operands, code, output, wanted_only)
            case ops.Norm():
                gain, bias = self._optional(op.gain), self._optional(op.bias)
                size = value.shape[-1]
                program.norm(
                    operands[0], size, op.centred, op.epsilon, gain, bias, output, wanted_only
                )
            case ops.Experts():
                self._emit_experts(op, operands[0], operands[1], output)
            case ops.Softmax():
                program.softmax(operands[0], value.shape[-1], output, wanted_only)
            case ops.TopK():
                program.top_k(operands[0], op.indices, output, wanted_only)
            case ops.Hash():
                program.hash(operands, op.multipliers, op.modulus, output, wanted_only)
            case ops.Shift():
                bits = np.full(value.size, -1 if value.is_integer else 0, np.int32)
                initial = self._constant(bits.view(np.float32))
                program.remember(op.channel, None, operands[0])
                program.shift(op.channel, op.distance, initial, output, wanted_only)
            case ops.Rope():
                heads, cos, sin = operands
                program.rope(heads, value.shape[1], op.adjacent, cos, sin, output, wanted_only)
            case ops.Attention():
                queries, keys, values = operands
                program.remember(op.channel, keys, values)
                program.attention(
                    op.channel, queries, op.scale, op.window or 0, output, wanted_only
                )
            case ops.Take():
                program.gather(operands[0], list(op.indices), output, wanted_only)
            case ops.Constant() | ops.Reshape():
                raise AssertionError("these need no instruction")
            case _:
                assert_never(op)

    def _rounded_for(self, matrix: Matrix, source: Slot) -> Slot:
        if isinstance(matrix, Floats):
            return source
        target = _native.Format.int8 if isinstance(matrix, Int8) else _native.Format.ternary
        rounded = self._temporary(self._isa.rounded_width(target, source.width))
        self.program.round(target, source, rounded, self._wanted_only)
        return rounded

    def _emit_experts(self, op: ops.Experts, source: Slot, choices: Slot, output: Slot) -> None:
        rows, columns = op.matrices[0].shape
        inputs = [
            self._rounded_for(op.matrices[0], _resized(source, columns, start))
            for start in range(0, source.width, columns)
        ]
        padding = [(0, 0), (0, _in_whole_panels(rows) - rows)]
        self.program.experts(
            [self._packed[matrix] for matrix in op.matrices],
            choices,
            inputs * (choices.width // len(inputs)),
            None if op.biases is None else self._constant(np.pad(op.biases, padding)),
            output,
            self._wanted_only,
        )

    def _emit_linear(self, op: ops.Linear, source: Slot, output: Slot) -> None:
        kept = None
        if isinstance(op.matrix, Int8) and op.matrix.kept_columns:
            kept = self._gathered(source, op.matrix.kept_columns)
            source = self._without(source, op.matrix.kept_columns)
        source = self._rounded_for(op.matrix, source)
        width = _in_whole_panels(output.width)
        bias = None if op.bias is None else np.pad(op.bias, (0, width - output.width))
        self.program.linear(
            self._packed[op.matrix],
            source,
            kept,
            self._optional(bias),
            _resized(output, width),
            self._wanted_only,
        )

    def _without(self, source: Slot, columns: Sequence[int]) -> Slot:
        mask = np.ones(source.width)
        mask[list(columns)] = 0
        result = self._temporary(source.width)
        code = [(_native.Function["multiply"], 0, 1)]
        self.program.map([source, self._constant(mask)], code, result, self._wanted_only)
        return result
