"""The elementwise functions that a `Map` can apply, each defined by its NumPy form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)  # NumPy has none


def _gelu(x: Array) -> Array:
    result: Array = x / 2 * (1 + _erf(x / math.sqrt(2)))
    return result


def _to_int(x: Array) -> Array:
    """What does not fit becomes an integer that no table accepts. Arm's cast makes NaN 0."""
    return np.where(np.abs(x) < 2**31, x, -(2**31)).astype(np.int32)


def _as_number(test: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: test(a, b).astype(np.result_type(a, b))


def _where(test: Array, a: Array, b: Array) -> Array:
    return np.where(test != 0, a, b)


def _gelu_tanh(x: Array) -> Array:
    result: Array = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return result


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "atan2": np.arctan2,
    "less": _as_number(np.less),
    "less_equal": _as_number(np.less_equal),
    "equal": _as_number(np.equal),
    "where": _where,
    "copy": np.copy,
    "to_float": lambda x: x.astype(np.float32),
    "to_int": _to_int,
    "abs": np.abs,
    "round": np.rint,
    "floor": np.floor,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "softplus": lambda x: np.logaddexp(0, x),
    "cos": np.cos,
    "sin": np.sin,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}
