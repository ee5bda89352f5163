"""Values, and the plan that they form."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

import dunnock.plan.ops as ops
from dunnock.plan.ops import Constant, Instruction, Map, Op, Reshape, Take
from dunnock.plan.weights import Matrix

PAGE_POSITIONS = 32


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The result of an op for one token. Arithmetic and slicing build further values."""

    op: Op
    operands: tuple["Value", ...]
    shape: tuple[int, ...]

    __array_ufunc__ = None  # so that `array * value` reaches __rmul__

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_integer(self) -> bool:
        if isinstance(self.op, ops.Shift | Reshape | Take | ops.Pick):
            return self.operands[0].is_integer
        if isinstance(self.op, Map):
            return self.op.program[-1].function == "to_int"
        return isinstance(self.op, ops.Input | ops.Hash) or (
            isinstance(self.op, ops.TopK) and self.op.indices
        )

    def reshape(self, *shape: int) -> "Value":
        """One length may be -1."""
        if -1 in shape:
            rest = self.size // -math.prod(shape)
            shape = tuple(rest if length == -1 else length for length in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return Value(Reshape(), (self,), shape)

    def __getitem__(self, columns: slice) -> "Value":
        if len(self.shape) != 1:
            raise ValueError("only a flat value can be sliced")
        indices = range(self.size)[columns]
        return Value(Take(indices), (self,), (len(indices),))

    def __add__(self, other: "Operand") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return apply("divide", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | ArrayLike


def constant(array: ArrayLike) -> Value:
    values = np.asarray(array, np.float32)
    return Value(Constant(values), (), values.shape)


def apply(function: str, *operands: Operand) -> Value:
    """One of `FUNCTIONS`, element by element. Operands broadcast as in NumPy."""
    values = tuple(each if isinstance(each, Value) else constant(each) for each in operands)
    program = (Instruction(function, tuple(range(len(values)))),)
    return Value(Map(program), values, np.broadcast_shapes(*(value.shape for value in values)))


def ancestry(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they depend on, each after its operands."""
    ordered: dict[Value, None] = {}
    pending = list(roots)[::-1]  # a stack of our own, as deep models pass Python's limit
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)


class Channel(NamedTuple):
    """What one op keeps for each position. A shift has values and no keys."""

    heads: int
    key_size: int
    value_size: int
    halves: bool  # float16, not float32


class Layout(NamedTuple):
    """What a sequence keeps: channels in pages, which grow with it, and states in one slot."""

    channels: tuple[Channel, ...]
    states: tuple[int, ...] = ()  # floats in each

    @property
    def page_bytes(self) -> int:
        return PAGE_POSITIONS * sum(
            heads * (keys + values) * (2 if halves else 4)
            for heads, keys, values, halves in self.channels
        )

    @property
    def slot_bytes(self) -> int:
        return 4 * sum(self.states)


_Kept = TypeVar("_Kept")


def _in_order(numbered: list[tuple[int, _Kept]], kind: str) -> tuple[_Kept, ...]:
    if sorted(number for number, _ in numbered) != list(range(len(numbered))):
        raise ValueError(f"{kind} must be numbered from 0, each used once")
    by_number = dict(numbered)
    return tuple(by_number[number] for number in range(len(numbered)))


@dataclass(frozen=True, eq=False)
class Plan:
    """A model, as what it computes for one token."""

    outputs: Mapping[str, Value]
    half_cache: bool = False  # whether attention keeps its keys and values in float16

    @functools.cached_property
    def values(self) -> list[Value]:
        """Every value, each after its operands."""
        return ancestry(self.outputs.values())

    @functools.cached_property
    def nested_values(self) -> list[Value]:
        """Likewise, with the values of each scan's body before that scan."""
        nested = []
        for value in self.values:
            if isinstance(value.op, ops.Scan):
                nested += value.op.body.nested_values
            nested.append(value)
        return nested

    @property
    def matrices(self) -> set[Matrix]:
        return {matrix for value in self.nested_values for matrix in ops.matrices_of(value.op)}

    @property
    def causal_only(self) -> bool:
        """Whether a two-way prompt, in which positions see later ones, has no meaning here."""
        return any(
            isinstance(op := value.op, ops.Scan) or (isinstance(op, ops.Attention) and op.scoring)
            for value in self.values
        )

    @property
    def rescores(self) -> bool:
        """Whether a head takes a second pass, and so gains from knowing what a row allows."""
        return any(isinstance(op := value.op, ops.Head) and op.exact for value in self.values)

    @property
    def scorer(self) -> Value | None:
        """The head, whose operand is the model's last hidden state."""
        return next((v for v in reversed(self.values) if isinstance(v.op, ops.Head)), None)

    @functools.cached_property
    def layout(self) -> Layout:
        channels, states = [], []
        shifted = set()
        for value in self.values:
            if isinstance(op := value.op, ops.Attention):
                heads, key_size = value.operands[1].shape
                # Terms such as positions and running sums need every bit that they have.
                halves = self.half_cache and not (op.scoring and op.scoring.terms)
                channels.append((op.channel, Channel(heads, key_size, value.shape[1], halves)))
            elif isinstance(op, ops.Shift) and (op.channel, value.operands[0]) not in shifted:
                shifted.add((op.channel, value.operands[0]))
                channels.append((op.channel, Channel(1, 0, value.size, False)))
            elif isinstance(op, ops.Scan):
                states.append((op.state, op.body.outputs["state"].size))
        return Layout(_in_order(channels, "cache channels"), _in_order(states, "states"))

    def rewritten(self, rule: Callable[[Value, Value], Value]) -> "Plan":
        """Replaces each value, in bodies too, by `rule(original, the same over new operands)`."""
        replacements: dict[Value, Value] = {}
        for value in self.values:
            if isinstance(op := value.op, ops.Scan):
                op = ops.Scan(op.body.rewritten(rule), op.state)
            operands = tuple(replacements[operand] for operand in value.operands)
            replacements[value] = rule(value, Value(op, operands, value.shape))
        outputs = {name: replacements[value] for name, value in self.outputs.items()}
        return dataclasses.replace(self, outputs=outputs)
