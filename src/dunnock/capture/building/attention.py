"""A weighted sum over the keys, as attention: plain where it can be, and else with scoring."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.capture.building.builder import Builder
from dunnock.capture.building.visibility import by_distance, rows_of, window_of
from dunnock.capture.formula import Formula, call, interpret, parts
from dunnock.capture.recording.labels import Array, compressed
from dunnock.capture.recording.pair_formulas import Normalised, Product, Table, Term
from dunnock.capture.recording.trace import Operand
from dunnock.capture.refusal import Refusal, leak
from dunnock.plan import FUNCTIONS, Value, ops

_LARGEST_IN_HALVES = 4096  # well short of float16's limit, as other texts will go further


@dataclass(frozen=True, eq=False)
class _Score:
    queries: Value  # [heads, size]
    keys: Value
    scale: float


@dataclass(frozen=True, eq=False)
class _Sided:
    side: int
    value: Value  # [heads, 1]


def attention(
    builder: Builder,
    weights: object,
    mixed: Term | None,
    heads: int,
    built: Mapping[Operand, Value],
) -> Value:
    """`[heads, size]`: the sum of `weights * mixed`, or of the weights alone."""
    mixer = _Mixer(builder, heads, built)
    values = builder.constant(np.ones((heads, 1))) if mixed is None else mixer.term(mixed)
    return mixer.mix(weights, values)


def _has_softmax(formula: object) -> bool:
    return any(isinstance(part, Normalised) for part in parts(formula))


class _Mixer:
    """While a formula is simplified, its leaves are floats, tables, scores and sided values."""

    def __init__(self, builder: Builder, heads: int, built: Mapping[Operand, Value]) -> None:
        self._builder = builder
        self._heads = heads
        self._built = built

    def term(self, term: Term) -> Value:
        return self._builder.gathered(self._builder.elements(self._built[term.operand])[term.rows])

    def mix(self, weights: object, values: Value) -> Value:
        if _has_softmax(weights):
            return self._around_softmax(self._simplified(weights, None), values)
        return self._attend(weights, values, softmax=False)

    def _around_softmax(self, weights: object, values: Value) -> Value:
        """What follows a softmax must be linear in it, as in differential attention."""
        builder = self._builder
        if isinstance(weights, Normalised):
            try:
                if weights.side == 0:
                    raise leak()
                return self._attend(weights.scores, values, softmax=True, sinks=weights.sinks)
            except Refusal as refusal:
                raise refusal.at(weights.site) from None
        if isinstance(weights, Formula) and len(weights.arguments) == 2:
            function, (a, b) = weights.function, weights.arguments
            if function in ("add", "subtract"):
                return builder.apply(function, *(self._around_softmax(x, values) for x in (a, b)))
            if function == "multiply" and _has_softmax(b):
                a, b = b, a
            if function in ("multiply", "divide") and (factor := self._one_sided(b)):
                if factor.side == 1:
                    return self._around_softmax(a, builder.apply(function, values, factor.value))
                return builder.apply(function, self._around_softmax(a, values), factor.value)
        raise Refusal("uses attention weights that were changed after their softmax")

    def _one_sided(self, leaf: object) -> _Sided | None:
        if isinstance(leaf, float) or (isinstance(leaf, np.ndarray) and leaf.shape[1:] == (1,)):
            return _Sided(0, self._builder.constant(leaf))
        return leaf if isinstance(leaf, _Sided) else None

    def _attend(
        self, formula: object, values: Value, *, softmax: bool, sinks: Array | None = None
    ) -> Value:
        builder = self._builder
        if _has_softmax(formula):
            raise Refusal("takes a softmax of attention weights")
        window = window_of(formula, builder.length, softmax=softmax)
        simple = self._simplified(formula, window)
        scores = [part for part in parts(simple) if isinstance(part, _Score)]
        if len(scores) > 1:
            raise Refusal("combines several products of queries and keys other than by adding")
        zeros = builder.constant(np.zeros((self._heads, 1)))
        score = scores[0] if scores else _Score(zeros, zeros, 1.0)
        queries, keys, scoring = score.queries, score.keys, None
        is_wide = any(operand.largest > _LARGEST_IN_HALVES for operand in self._built)
        if simple is not score or not softmax or sinks is not None or is_wide:
            sided = [part for part in parts(simple) if isinstance(part, _Sided)]
            sides = [[each for each in sided if each.side == side] for side in range(2)]
            count = max(*map(len, sides), int(is_wide))  # with a term, a cache stays float32
            if sided and softmax and sinks is None:
                # A padding mask may hide every key. PyTorch's attention then gives zeros.
                sinks = np.full(self._heads, np.finfo(np.float32).min)
            for own in sides:
                own += [_Sided(0, zeros) for _ in range(count - len(own))]
            queries, keys = (
                builder.join([whole, *(each.value for each in own)], axis=1)
                for whole, own in zip((queries, keys), sides, strict=True)
            )
            program, tables = _compiled(simple, [score, *sides[0], *sides[1]])
            scoring = ops.Scoring(program, count, tables, softmax, sinks)
            builder.is_limited |= any(table.ndim == 3 for table in tables)
        op = ops.Attention(0, score.scale, window, scoring)
        return builder.make(op, [queries, *self._shared(keys, values)], values.shape)

    def _shared(self, keys: Value, values: Value) -> list[Value]:
        """Neighbouring heads that read the same keys and values keep them once."""
        both = [self._builder.elements(each) for each in (keys, values)]
        group = max(
            size
            for size in range(1, self._heads + 1)
            if self._heads % size == 0 and all((x == x[::size].repeat(size, 0)).all() for x in both)
        )
        return [self._builder.gathered(each[::group]) for each in both]

    def _simplified(self, formula: object, window: int | None) -> Any:
        """For the keys that are visible, where masks are constant and drop out."""
        known: dict[tuple[object, ...], object] = {}

        def leaf(part: object) -> object:
            match part:
                case Product(terms=(queries, keys)):
                    key = tuple(x for t in part.terms for x in (t.operand, t.rows.tobytes()))
                    return known.setdefault(key, _Score(self.term(queries), self.term(keys), 1.0))
                case Term():
                    return _Sided(part.side, self.term(part))
                case Table():
                    return self._table(rows_of(part), window)
            return part

        return interpret(formula, leaf, self._folded)

    def _table(self, table: Array, window: int | None) -> object:
        _, queries, keys = table.shape
        if queries != keys:
            rows = self._builder.by_position(table.reshape(len(table), -1, 1).swapaxes(0, 1))
            return _Sided(int(keys > 1), self._builder.broadcast(rows, (self._heads, 1)))
        short = by_distance(table, window)
        if short is None:
            return np.ascontiguousarray(compressed(table, (0,)))
        return float(short.item()) if short.size == 1 else np.ascontiguousarray(short)

    def _folded(self, function: str, *arguments: Any) -> object:
        if all(isinstance(each, float) for each in arguments):
            with np.errstate(all="ignore"):
                return float(FUNCTIONS[function](*np.array(arguments, np.float32)))
        sides = {each.side for each in arguments if isinstance(each, _Sided)}
        if len(sides) == 1 and all(isinstance(each, _Sided | float) for each in arguments):
            values = [
                x.value if isinstance(x, _Sided) else self._builder.constant(x) for x in arguments
            ]
            return _Sided(sides.pop(), self._builder.apply(function, *values))
        match function, *arguments:
            case "where", float(test), a, b:
                return a if test else b
            case ("add" | "subtract", x, float(0)) | ("add", float(0), x):
                return x
            case ("multiply" | "divide", x, float(1)) | ("multiply", float(1), x):
                return x
            case ("multiply", _Score() as x, float(by)) | ("multiply", float(by), _Score() as x):
                return _Score(x.queries, x.keys, x.scale * by)
            case "divide", _Score() as x, float(by):
                return _Score(x.queries, x.keys, x.scale / by)
            case "add", _Score() as a, _Score() as b:  # as in latent attention
                builder = self._builder
                scaled = builder.apply("multiply", b.queries, builder.constant(b.scale / a.scale))
                joined = builder.join([a.queries, scaled], 1), builder.join([a.keys, b.keys], 1)
                return _Score(*joined, a.scale)
        return call(function, *arguments)


def _compiled(formula: object, inputs: list[object]) -> tuple[ops.Map, tuple[Array, ...]]:
    """A map over the inputs and then the tables, which hold its numbers too."""
    constants = [part for part in parts(formula) if isinstance(part, float | np.ndarray)]
    numbers = {id(part): number for number, part in enumerate([*inputs, *constants])}
    program: list[ops.Instruction] = []

    def emit(function: str, *arguments: int) -> int:
        program.append(ops.Instruction(function, arguments))
        return len(numbers) + len(program) - 1

    last = interpret(formula, lambda leaf: numbers[id(leaf)], emit)
    if not program:
        emit("copy", last)
    with np.errstate(over="ignore"):
        tables = tuple(np.array(each, np.float32, ndmin=2) for each in constants)
    return ops.Map(tuple(program)), tables
