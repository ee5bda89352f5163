"""The ops that stay within a row and hold no matrix. `plan/evaluate.py` defines them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dunnock.backends.torch.devices import Device
from dunnock.backends.torch.frames import Frame, Kernel
from dunnock.plan import Value, ops

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "power": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "atan2": torch.atan2,
    "less": lambda a, b: (a < b).float(),
    "less_equal": lambda a, b: (a <= b).float(),
    "equal": lambda a, b: (a == b).float(),
    "where": lambda test, a, b: torch.where(test != 0, a, b),
    "copy": lambda x: x,  # no op writes to its operands
    "to_float": Tensor.float,
    "to_int": Tensor.long,
    "abs": torch.abs,
    "round": torch.round,
    "floor": torch.floor,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "erf": torch.erf,
    "softplus": functional.softplus,
    "cos": torch.cos,
    "sin": torch.sin,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


def elementwise(op: ops.Map) -> Callable[[Sequence[Tensor]], Tensor]:
    """Each result is freed after its last use, as those of a scoring are large."""
    last_use = {each: at for at, (_, arguments) in enumerate(op.program) for each in arguments}
    steps = [
        (FUNCTIONS[name], arguments, {each for each in arguments if last_use[each] == at})
        for at, (name, arguments) in enumerate(op.program)
    ]

    def run(operands: Sequence[Tensor]) -> Tensor:
        values = dict(enumerate(operands))
        for number, (function, arguments, spent) in enumerate(steps, len(operands)):
            values[number] = function(*[values[each] for each in arguments])
            for each in spent:
                del values[each]
        return values[len(operands) + len(steps) - 1]

    return run


def within_row(value: Value, device: Device) -> Kernel:
    shape = value.shape
    match op := value.op:
        case ops.Constant():
            array = device.tensor(op.array)
            return lambda frame: array.expand(frame.rows, *shape)
        case ops.Map():
            return _map(op, value)
        case ops.Reduce():
            return lambda _, x: _REDUCTIONS[op.function](x, -1)
        case ops.MatMul():
            return lambda _, a, b: a @ (b.transpose(-1, -2) if op.transposed else b)
        case ops.Norm():
            return _norm(op, shape[-1], device)
        case ops.Softmax():
            return lambda _, x: x.softmax(-1)
        case ops.Hash():
            return functools.partial(_hash, op)
        case ops.Reshape():
            return lambda frame, x: x.reshape(frame.rows, *shape)
        case ops.Take():
            return _take(op, shape, device)
        case ops.Concat():
            return lambda frame, *parts: torch.cat(
                [part.reshape(frame.rows, -1) for part in parts], 1
            ).view(-1, *shape)
        case ops.Pick():
            return lambda frame, x, indices: (
                x.reshape(frame.rows, -1).gather(1, indices.reshape(frame.rows, -1))
            ).view(-1, *shape)
        case _:
            raise TypeError(f"{type(op).__name__} does not stay within a row")


def _map(op: ops.Map, value: Value) -> Kernel:
    evaluate, shape = elementwise(op), value.shape
    if all(each.shape == shape for each in value.operands):
        return lambda _, *operands: evaluate(operands)
    # New axes go after the rows.
    axes = [(slice(None), *[None] * (len(shape) - len(each.shape))) for each in value.operands]

    def run(_: Frame, *operands: Tensor) -> Tensor:
        return evaluate([x[own] for x, own in zip(operands, axes, strict=True)]).expand(-1, *shape)

    return run


def _norm(op: ops.Norm, size: int, device: Device) -> Kernel:
    # PyTorch's fused kernels do not all take a norm without a gain.
    gain = device.tensor(np.ones(size, np.float32) if op.gain is None else op.gain)
    bias = None if op.bias is None else device.tensor(op.bias)
    if op.centred:
        return lambda _, x: functional.layer_norm(x, (size,), gain, bias, op.epsilon)
    if bias is None:
        return lambda _, x: functional.rms_norm(x, (size,), gain, op.epsilon)
    return lambda _, x: functional.rms_norm(x, (size,), gain, op.epsilon) + bias


def _hash(op: ops.Hash, frame: Frame, *operands: Tensor) -> Tensor:
    numbers = [each.reshape(frame.rows) for each in operands]
    products = [each * factor for each, factor in zip(numbers, op.multipliers, strict=True)]
    mixed = functools.reduce(torch.bitwise_xor, products) % op.modulus
    return mixed.masked_fill_(functools.reduce(torch.minimum, numbers) < 0, op.modulus)


def _take(op: ops.Take, shape: tuple[int, ...], device: Device) -> Kernel:
    if isinstance(run := op.indices, range) and run.step > 0:
        columns = slice(run.start, run.stop, run.step)
        return lambda frame, x: x.reshape(frame.rows, -1)[:, columns].reshape(-1, *shape)
    indices = device.tensor(np.array(op.indices, np.int64))
    return lambda frame, x: x.reshape(frame.rows, -1).index_select(1, indices).view(-1, *shape)


def ranking(_: Frame, x: Tensor) -> Tensor:
    """Indices, best first. Unlike `topk`, a stable sort gives a tie to the earlier."""
    return x.sort(dim=1, descending=True, stable=True).indices


def rope_factors(op: ops.Rope, size: int, pairs: int, device: Device) -> Kernel:
    """(cos, sin) to `[rows, 2, size]`: what multiplies each element, and what its partner.

    They are made once, and serve every layer.
    """
    first, second = op.partners(pairs)
    # Each entry is one of: 1, 0, the cosines, the sines, and the negated sines.
    entries = np.repeat(np.array([[0], [1]], np.int64), size, axis=1)
    entries[0, first] = entries[0, second] = 2 + np.arange(pairs)
    entries[1, second] = entries[0, first] + pairs
    entries[1, first] = entries[0, first] + 2 * pairs
    indices, fixed = device.tensor(entries.ravel()), device.tensor(np.array([1, 0], np.float32))

    def run(frame: Frame, cos: Tensor, sin: Tensor) -> Tensor:
        choices = torch.cat([fixed.expand(frame.rows, 2), cos, sin, -sin], 1)
        return choices.index_select(1, indices).view(-1, 2, size)

    return run


def rope(op: ops.Rope, size: int, pairs: int, device: Device) -> Kernel:
    """(x, the result of `rope_factors`)"""
    first, second = op.partners(pairs)
    order = np.arange(size, dtype=np.int64)
    order[first], order[second] = second, first
    partners = device.tensor(order)

    def run(_: Frame, x: Tensor, factors: Tensor) -> Tensor:
        swapped = x.gather(2, partners.expand_as(x))
        return (x * factors[:, :1]).addcmul_(swapped, factors[:, 1:])

    return run
