"""The native instructions for each op, once its operands and its result have slots."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np
from numpy.typing import ArrayLike

from dunnock import _native
from dunnock._native import Slot
from dunnock.backends.native.broadcasting import UNSTRETCHED, Stretch, stretch_of
from dunnock.backends.native.frame import Frame
from dunnock.backends.native.packing import Packed, format_of
from dunnock.plan import Floats, Int4, Int8, Layout, Matrix, Value, ops
from dunnock.plan.weights import format_name

_COPY = ops.Map((ops.Instruction("copy", (0,)),))
_MULTIPLY = ops.Map((ops.Instruction("multiply", (0, 1)),))


def resized(slot: Slot, width: int, skip: int = 0) -> Slot:
    return Slot(slot.space, slot.offset + skip, width)


def in_whole_panels(width: int) -> int:
    return -(-width // _native.WIDEST_PANEL) * _native.WIDEST_PANEL


def _code(op: ops.Map) -> list[tuple[_native.Function, Sequence[int]]]:
    return [(_native.Function[name], (arguments * 3)[:3]) for name, arguments in op.program]


def _label(op: ops.Op) -> str:
    """What a profile calls it."""
    kind = type(op).__name__.lower()
    if not isinstance(op, ops.Linear | ops.Experts):
        return kind
    matrix = ops.matrices_of(op)[0]
    return f"{kind} {format_name(matrix)} {matrix.shape[0]}x{matrix.shape[1]}"


class Emitter:
    def __init__(self, isa: _native.Isa, layout: Layout, packed: Packed) -> None:
        self.program = _native.Program(isa, _native.Layout(*layout))
        self.frame = Frame()
        self._isa = isa
        self._packed = packed
        self._port_spaces: set[int] = set()
        self._remembered: set[int] = set()  # the channels of shifts
        self._temporaries: list[Slot] = []  # of the op in hand
        self._wanted_only = False  # likewise

    def port(self, width: int) -> Slot:
        slot = self.program.port(width)
        self._port_spaces.add(slot.space)
        return slot

    def constant(self, array: ArrayLike) -> Slot:
        return self.program.constant(np.ascontiguousarray(array, np.float32).ravel())

    def copy(self, source: Slot, target: Slot, wanted_only: bool) -> None:
        self.program.label("copy")
        self.program.map([(source, *UNSTRETCHED)], _code(_COPY), target, wanted_only)

    def emit(self, value: Value, operands: list[Slot], output: Slot, wanted_only: bool) -> None:
        program, op = self.program, value.op
        self._wanted_only = wanted_only
        program.label(_label(op))
        match op:
            case ops.Input():
                program.input(_native.Source[op.name], output, wanted_only)
            case ops.Given():
                program.given(output, wanted_only)
            case ops.Lookup():
                table = self._packed.tables.get(op.matrix) or self._packed.panels[op.matrix]
                program.lookup(table, operands[0], output, wanted_only)
            case ops.Linear():
                self._emit_linear(op, operands[0], output)
            case ops.Experts():
                self._emit_experts(op, operands[0], self._off_port(operands[1]), output)
            case ops.Map():
                inputs = [
                    self._broadcast(slot, each.shape, value.shape)
                    for slot, each in zip(operands, value.operands, strict=True)
                ]
                program.map(inputs, _code(op), output, wanted_only)
            case ops.Reduce():
                program.reduce(_native.Reduction[op.function], operands[0], output, wanted_only)
            case ops.MatMul():
                (batch, m, k), n = value.operands[0].shape, value.shape[-1]
                a, b = operands
                program.matmul(a, b, batch, m, k, n, op.transposed, output, wanted_only)
            case ops.Norm():
                gain, bias = self._optional(op.gain), self._optional(op.bias)
                size = value.shape[-1]
                program.norm(
                    operands[0], size, op.centred, op.epsilon, gain, bias, output, wanted_only
                )
            case ops.Softmax():
                program.softmax(operands[0], value.shape[-1], output, wanted_only)
            case ops.TopK():
                program.top_k(operands[0], op.indices, output, wanted_only)
            case ops.Hash():
                program.hash(operands, op.multipliers, op.modulus, output, wanted_only)
            case ops.Rope():
                heads, cos, sin = operands
                program.rope(heads, value.shape[-1], op.adjacent, cos, sin, output, wanted_only)
            case ops.Turn(site, first_head, spared):
                size = value.shape[-1]
                program.turn(operands[0], size, spared, site, first_head, output, wanted_only)
            case ops.Attention():
                queries, keys, values = operands
                scoring, window = self._scoring(op.scoring), op.window or 0
                program.label("remember")
                program.remember(op.channel, keys, values)
                program.label(_label(op))
                program.attention(
                    op.channel, queries, op.scale, window, scoring, output, wanted_only
                )
            case ops.Shift():
                if op.channel not in self._remembered:
                    self._remembered.add(op.channel)
                    program.remember(op.channel, None, operands[0])
                bits = np.full(value.size, -1 if value.is_integer else 0, np.int32)
                initial = self.constant(bits.view(np.float32))
                program.shift(op.channel, op.distance, initial, output, wanted_only)
            case ops.Take():
                program.gather(operands[0], list(op.indices), output, wanted_only)
            case ops.Pick():
                program.pick(operands[0], operands[1], output, wanted_only)
            case ops.Concat():
                self._emit_concat(operands, output)
            case ops.Constant() | ops.Reshape() | ops.Port() | ops.Scan():
                raise AssertionError("lowering deals with these itself")
            case _:
                assert_never(op)
        while self._temporaries:
            self.frame.free(self._temporaries.pop())

    def _temporary(self, width: int) -> Slot:
        self._temporaries.append(self.frame.allocate(width))
        return self._temporaries[-1]

    def _optional(self, array: ArrayLike | None) -> Slot | None:
        return None if array is None else self.constant(array)

    def _off_port(self, source: Slot) -> Slot:
        """A product needs its rows evenly spaced, which those of a port are not."""
        if source.space not in self._port_spaces:
            return source
        result = self._temporary(source.width)
        self.copy(source, result, self._wanted_only)
        return result

    def _gathered(self, source: Slot, indices: Sequence[int]) -> Slot:
        result = self._temporary(len(indices))
        self.program.gather(source, indices, result, self._wanted_only)
        return result

    def _broadcast(
        self, source: Slot, shape: tuple[int, ...], target: tuple[int, ...]
    ) -> tuple[Slot, *Stretch]:
        if stretch := stretch_of(shape, target):
            return source, *stretch
        indices = np.broadcast_to(np.arange(source.width).reshape(shape), target)
        return self._gathered(source, indices.ravel().tolist()), *UNSTRETCHED

    def _scoring(self, scoring: ops.Scoring | None) -> _native.Scoring | None:
        if scoring is None:
            return None
        tables = []
        for table in scoring.tables:
            heads, *queries, keys = table.shape
            tables.append((self.constant(table), heads, queries[0] if queries else 0, keys))
        sinks = [] if scoring.sinks is None else scoring.sinks.tolist()
        return _native.Scoring(_code(scoring.map), scoring.terms, tables, scoring.softmax, sinks)

    def _emit_concat(self, pieces: list[Slot], output: Slot) -> None:
        if sum(piece.width for piece in pieces) != output.width:
            raise ValueError("the pieces of a concatenation do not fill it")
        start = 0
        for piece in pieces:
            self.copy(piece, resized(output, piece.width, start), self._wanted_only)
            start += piece.width

    def _rounded_for(self, matrix: Matrix, source: Slot) -> Slot:
        if isinstance(matrix, Floats):
            return self._off_port(source)
        target = format_of(matrix)
        rounded = self._temporary(self._isa.rounded_width(target, source.width))
        self.program.round(target, source, rounded, self._wanted_only)
        return rounded

    def _emit_experts(self, op: ops.Experts, source: Slot, choices: Slot, output: Slot) -> None:
        rows, columns = op.matrices[0].shape
        self.program.label("round")
        inputs = [
            self._rounded_for(op.matrices[0], resized(source, columns, start))
            for start in range(0, source.width, columns)
        ]
        padding = [(0, 0), (0, in_whole_panels(rows) - rows)]
        self.program.label(_label(op))
        self.program.experts(
            [self._packed.panels[matrix] for matrix in op.matrices],
            choices,
            inputs * (choices.width // len(inputs)),
            None if op.biases is None else self.constant(np.pad(op.biases, padding)),
            output,
            self._wanted_only,
        )

    def _emit_linear(self, op: ops.Linear, source: Slot, output: Slot) -> None:
        program, wanted_only = self.program, self._wanted_only
        program.label("round")
        kept, rest = None, source
        if isinstance(op.matrix, Int8 | Int4) and op.matrix.kept_columns:
            kept = self._gathered(source, op.matrix.kept_columns)
            rest = self._without(source, op.matrix.kept_columns)
        rest = self._rounded_for(op.matrix, rest)
        padded = resized(output, in_whole_panels(output.width))
        padding = (0, padded.width - output.width)
        bias = None if op.bias is None else self.constant(np.pad(op.bias, padding))
        program.label(_label(op))
        program.linear(self._packed.panels[op.matrix], rest, kept, bias, padded, wanted_only)
        if isinstance(op, ops.Head) and op.exact:
            exact, source = self._packed.tables[op.exact], self._off_port(source)
            program.label("rescore")
            program.rescore(exact, ops.RESCORED, source, bias, output, wanted_only)

    def _without(self, source: Slot, columns: Sequence[int]) -> Slot:
        mask = np.ones(source.width)
        mask[list(columns)] = 0
        result = self._temporary(source.width)
        inputs = [(source, *UNSTRETCHED), (self.constant(mask), *UNSTRETCHED)]
        self.program.map(inputs, _code(_MULTIPLY), result, self._wanted_only)
        return result
