"""Activations, under the names that transformers gives them."""

import functools
from collections.abc import Callable

from dunnock.plan import Value, apply

Activation = Callable[[Value], Value]

gelu: Activation = functools.partial(apply, "gelu")
gelu_tanh: Activation = functools.partial(apply, "gelu_tanh")
relu: Activation = functools.partial(apply, "relu")
sigmoid: Activation = functools.partial(apply, "sigmoid")
silu: Activation = functools.partial(apply, "silu")
tanh: Activation = functools.partial(apply, "tanh")


def squared_relu(x: Value) -> Value:
    positive = relu(x)
    return positive * positive


ACTIVATIONS: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_python": gelu,
    "gelu_accurate": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_new": gelu_tanh,
    "gelu_python_tanh": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "gelu_tanh": gelu_tanh,  # our own name
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": relu,
    "relu2": squared_relu,
    "sigmoid": sigmoid,
    "silu": silu,
    "swish": silu,
    "tanh": tanh,
}
