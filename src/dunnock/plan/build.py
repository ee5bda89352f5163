"""The words that a family uses to describe its model. A mistake in shapes is a ValueError."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dunnock.plan.graph import Value, apply
from dunnock.plan.ops import (
    Attention,
    Experts,
    Given,
    Hash,
    Head,
    Input,
    Linear,
    Lookup,
    Norm,
    Rope,
    Shift,
    Softmax,
    TopK,
    Vector,
)
from dunnock.plan.weights import Matrix


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def token() -> Value:
    return Value(Input("token"), (), ())


def position() -> Value:
    return Value(Input("position"), (), ())


def given(size: int) -> Value:
    return Value(Given(), (), (size,))


def lookup(table: Matrix, index: Value) -> Value:
    _require(index.is_integer and index.size == 1, "a lookup's index is one integer")
    return Value(Lookup(table), (index,), (table.shape[1],))


def _product(op: Linear, x: Value) -> Value:
    rows, columns = op.matrix.shape
    _require(x.size == columns, f"a matrix of {columns} columns cannot take {x.shape}")
    _require(op.bias is None or op.bias.shape == (rows,), "a bias has one entry per row")
    return Value(op, (x if len(x.shape) == 1 else x.reshape(-1),), (rows,))


def linear(x: Value, matrix: Matrix, bias: Vector | None = None) -> Value:
    """`x` is flattened first, so it may still be in heads."""
    return _product(Linear(matrix, bias), x)


def head(x: Value, matrix: Matrix, bias: Vector | None = None) -> Value:
    return _product(Head(matrix, bias), x)


def experts(
    x: Value, choices: Value, matrices: Sequence[Matrix], biases: NDArray[np.float32] | None = None
) -> Value:
    """`x` is one input for all the chosen experts, or one for each. Only those are computed."""
    rows, columns = matrices[0].shape
    _require(all(each.shape == (rows, columns) for each in matrices), "experts differ in shape")
    _require(choices.is_integer and len(choices.shape) == 1, "choices are a list of integers")
    _require(x.shape in ((columns,), (choices.size, columns)), f"experts cannot take {x.shape}")
    _require(biases is None or biases.shape == (len(matrices), rows), "each expert has one bias")
    return Value(Experts(tuple(matrices), biases), (x, choices), (choices.size, rows))


def top_k(x: Value, k: int) -> tuple[Value, Value]:
    """The largest values, and their indices."""
    _require(len(x.shape) == 1 and 0 < k <= x.size, f"cannot take the best {k} of {x.shape}")
    return Value(TopK(indices=False), (x,), (k,)), Value(TopK(indices=True), (x,), (k,))


def softmax(x: Value) -> Value:
    return Value(Softmax(), (x,), x.shape)


def hashed(multipliers: Mapping[Value, int], modulus: int) -> Value:
    _require(
        all(each.is_integer and each.size == 1 for each in multipliers), "a hash is of integers"
    )
    return Value(Hash(tuple(multipliers.values()), modulus), tuple(multipliers), ())


def shift(x: Value, distance: int = 1, *, channel: int) -> Value:
    _require(distance > 0, "a shift looks back")
    return Value(Shift(channel, distance), (x,), x.shape)


def _norm(op: Norm, x: Value) -> Value:
    fits = all(each is None or each.shape == x.shape[-1:] for each in (op.gain, op.bias))
    _require(fits, "a norm's gain and bias cover the last axis")
    return Value(op, (x,), x.shape)


def rms_norm(x: Value, gain: Vector | None, epsilon: float) -> Value:
    return _norm(Norm(False, epsilon, gain), x)


def layer_norm(x: Value, gain: Vector | None, bias: Vector | None, epsilon: float = 1e-5) -> Value:
    return _norm(Norm(True, epsilon, gain, bias), x)


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding. Build it once, and call it on the heads of every layer."""

    cos: Value
    sin: Value
    adjacent: bool

    def __call__(self, heads: Value) -> Value:
        _require(len(heads.shape) == 2, "RoPE takes [heads, size]")
        _require(2 * self.cos.size <= heads.shape[1], "RoPE has more pairs than a head holds")
        return Value(Rope(self.adjacent), (heads, self.cos, self.sin), heads.shape)


def rotary(frequencies: ArrayLike, *, adjacent: bool, scale: float = 1.0) -> Rotary:
    """Angles are float32 products, as in PyTorch models, whose rounding shows at long range."""
    angles = apply("to_float", position()) * np.asarray(frequencies, np.float32)
    return Rotary(apply("cos", angles) * scale, apply("sin", angles) * scale, adjacent)


def attention(
    queries: Value,
    keys: Value,
    values: Value,
    *,
    channel: int,
    scale: float | None = None,
    window: int | None = None,
) -> Value:
    """Operands are `[heads, size]`. Each attention of a plan has a channel of its own."""
    (heads, size), (groups, key_size) = queries.shape, keys.shape
    fits = size == key_size and heads % groups == 0 and values.shape[0] == groups
    _require(fits, f"attention cannot take {queries.shape}, {keys.shape} and {values.shape}")
    op = Attention(channel, size**-0.5 if scale is None else scale, window)
    return Value(op, (queries, keys, values), (heads, values.shape[1]))
