"""Norms, activations and BitNet's rounding, known by what they compute and not by their spelling.

A region of cheap ops with a single source is run in float64, at several magnitudes and both signs,
beside the op that it might be.
"""

from collections.abc import Callable, Mapping

import numpy as np

from dunnock.capture.building.builder import Builder, function_of
from dunnock.capture.recording.labels import Array, compressed
from dunnock.dtypes import to_float32
from dunnock.plan import FUNCTIONS, Floats, Ternary, Value, ops
from dunnock.plan.evaluate import evaluate

Function = Callable[[Array], Array]

_CHEAP = (ops.Map, ops.Reduce, ops.Reshape)
_DEEPEST = 12
_WIDEST = 1 << 15  # no norm or activation is as wide as a vocabulary
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_LARGEST_EPSILON = 1e-2  # beyond which even "subtract the mean" would pass for a norm
_TOLERANCE = 1e-6  # constants were rounded to float32


def computed(
    value: Value, known: dict[Value, Array], leaf: Callable[[Value], Array | None]
) -> Array:
    """`[rows, *shape]`. `leaf` gives a value outright, or None to have it computed."""
    pending = [value]
    while pending:
        current = pending[-1]
        if current not in known and (given := leaf(current)) is not None:
            known[current] = given
        missing = [] if current in known else [x for x in current.operands if x not in known]
        if missing:
            pending += missing
        elif pending.pop() not in known:
            arrays = [known[operand] for operand in current.operands]
            rows = max(map(len, arrays), default=1)
            with np.errstate(all="ignore"):
                known[current] = evaluate(
                    current, [np.broadcast_to(x, (rows, *x.shape[1:])) for x in arrays]
                )
    return known[value]


def _samples(shape: tuple[int, ...]) -> Array:
    drawn = np.random.default_rng(0).normal(0.2, 1, (3, *shape))
    scaled = drawn * np.reshape([0.01, 1, 30], (3, *(1,) * len(shape)))
    return np.concatenate([scaled, -scaled])


def _agree(actual: Array, expected: Array) -> bool:
    """Row by row, against the size of the row."""
    errors = np.abs(actual - expected).reshape(len(actual), -1).max(axis=1)
    return bool(
        (errors <= _TOLERANCE * np.abs(expected).reshape(len(actual), -1).max(axis=1)).all()
    )


class Regions:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._sources: dict[Value, list[Value]] = {}  # each value that it is a cheap function of
        self._trits: dict[Floats, Ternary | None] = {}

    def fused(self, _: Value, value: Value) -> Value:
        """A rule for `Plan.rewritten`."""
        if isinstance(op := value.op, ops.Linear) and isinstance(op.matrix, Floats):
            return self._as_ternary(value, op.matrix) or value
        if not isinstance(op, _CHEAP) or value.size > _WIDEST:
            return value
        inputs = [each for each in value.operands if not isinstance(each.op, ops.Constant)]
        chains = [[each, *self._sources.get(each, [])] for each in inputs]
        common = [x for x in chains[0] if all(x in chain for chain in chains)] if chains else []
        self._sources[value] = common[:_DEEPEST]
        if function_of(value) in ("multiply", "divide") and value.size > 1:
            for source, function in self._functions(value).items():
                if source not in value.operands or len(inputs) > 1:
                    x = self._builder.reshape(source, value.shape)
                    if found := self._as_norm(x, function) or self._as_activation(x, function):
                        return found
        return value

    def _functions(self, value: Value) -> Mapping[Value, Function]:
        """The value as a function of each of its sources of the same size, the furthest first."""

        def of(source: Value) -> Function:
            return lambda x: computed(value, {source: x.reshape(-1, *source.shape)}, lambda _: None)

        chain = self._sources.get(value, [])[::-1]
        return {x: of(x) for x in chain if x.size == value.size and not x.is_integer}

    def _as_activation(self, x: Value, function: Function) -> Value | None:
        few = np.linspace(-6, 6, 24)
        probe = np.resize(few, (-(-len(few) // x.size), *x.shape))
        result = function(probe)
        for name in _ACTIVATIONS:
            expected = np.resize(FUNCTIONS[name](few), probe.shape)
            if _agree(result, expected) and _agree(
                function(samples := _samples(x.shape)), FUNCTIONS[name](samples)
            ):
                return self._builder.apply(name, x)
        return None

    def _as_norm(self, x: Value, function: Function) -> Value | None:
        unit = np.random.default_rng(1).normal(size=(1, *x.shape))
        unit = _normalised(unit, True, 0)
        small = 1e-3
        huge, opposite, tiny = function(np.concatenate([unit * 1e6, unit * -1e6, unit * small]))
        with np.errstate(all="ignore"):
            bias, gain = (huge + opposite) / 2, (huge - opposite) / 2 / unit[0]
            shrunk = np.median((tiny - bias) / (huge - bias))
            epsilon = max(float(np.float32(small**2 * (1 / shrunk**2 - 1))), 1e-30)
        if not (epsilon <= _LARGEST_EPSILON and np.abs(gain).max() < 1e4):
            return None
        samples = _samples(x.shape)
        results = function(samples)
        for centred in (False, True):
            if _agree(results, _normalised(samples, centred, epsilon) * gain + bias):
                builder = self._builder
                gain, bias = (
                    compressed(each.round(10).astype(np.float32)) for each in (gain, bias)
                )
                norm = Value(ops.Norm(centred, epsilon), (x,), x.shape)
                scaled = builder.apply("multiply", norm, builder.constant(gain))
                return builder.apply("add", scaled, builder.constant(bias))
        return None

    def _as_ternary(self, linear: Value, matrix: Floats) -> Value | None:
        if matrix not in self._trits:
            self._trits[matrix] = _ternary(matrix)
        if (ternary := self._trits[matrix]) is None:
            return None
        (x,) = linear.operands
        samples = _samples(x.shape)
        unit = np.abs(samples).max(axis=1, keepdims=True) / 127
        for source, function in self._functions(x).items():
            if _agree(function(samples), np.rint(samples / unit) * unit):
                return Value(
                    ops.Linear(ternary), (self._builder.reshape(source, x.shape),), linear.shape
                )
        return None


def _normalised(x: Array, centred: bool, epsilon: float) -> Array:
    x = x - x.mean(axis=-1, keepdims=True) if centred else x
    with np.errstate(all="ignore"):
        return np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon))


def _ternary(matrix: Floats) -> Ternary | None:
    for rows in (1, matrix.shape[0]):  # the first row nearly always settles it
        weights = to_float32(matrix.read(0, rows))
        scale = float(np.abs(weights).max()) or 1.0
        trits = np.rint(weights / scale)
        # A straight-through `w + (q - w)` leaves rounding errors on `q`.
        if np.abs(weights - trits * scale).max() > 1e-5 * scale:
            return None
    scale = float(np.median(np.abs(weights[trits != 0]))) if trits.any() else 1.0
    codes = trits.astype(np.int8)
    return Ternary(matrix.shape, lambda start, stop: codes[start:stop], scale)
