"""Elementwise ops, each as a formula. Integers and truth values are carried as floats."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dunnock.capture.building.builder import Builder
from dunnock.capture.formula import Formula, call, interpret, substituted
from dunnock.capture.recording.labels import Labels, Traced, compressed, uniform, with_rank
from dunnock.capture.recording.pair_formulas import as_softmax
from dunnock.capture.recording.pairs import grid_for
from dunnock.capture.recording.rows import record_rows
from dunnock.capture.refusal import Refusal
from dunnock.capture.rules.call import RULES, Call, rewrite, rule
from dunnock.plan import Value

F = Formula


def _truth(x: F) -> F:
    return 1 - call("equal", x, 0)


def _truncated(x: F) -> F:
    return call("where", call("less", x, 0), -call("floor", -x), call("floor", x))


def _divide(a: F, b: F, rounding_mode: str | None = None) -> F:
    if rounding_mode is None:
        return a / b
    return call("floor", a / b) if rounding_mode == "floor" else _truncated(a / b)


def _clamp(x: F, low: Any = None, high: Any = None) -> F:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


def _by_sign(x: F, negative: object, positive: object) -> F:
    return call("where", call("less", 0, x), positive, negative)


def _elu(x: F, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> F:
    return _by_sign(x, call("expm1", x * input_scale) * alpha, x) * scale


def _softplus(x: F, beta: float = 1, threshold: float = 20) -> F:
    return call("where", call("less", threshold, x * beta), x, call("softplus", x * beta) / beta)


def _logaddexp(a: F, b: F) -> F:
    larger = call("maximum", a, b)
    total = larger + call("softplus", call("minimum", a, b) - larger)
    return call("where", call("equal", larger, -math.inf), larger, total)


def _nan_to_num(x: F, nan: Any = None, posinf: Any = None, neginf: Any = None) -> F:
    largest = torch.finfo(torch.float32).max
    x = call("where", call("equal", x, math.inf), largest if posinf is None else posinf, x)
    x = call("where", call("equal", x, -math.inf), -largest if neginf is None else neginf, x)
    return call("where", call("equal", x, x), x, nan or 0)


def _plain(function: str) -> Callable[..., F]:
    return lambda *arguments: call(function, *arguments)


_SAME_NAME = "abs cos sin tanh sigmoid relu silu exp expm1 log log1p sqrt erf floor atan2"
_FORMULAS: dict[str, Callable[..., F]] = {
    **{name: _plain(name) for name in [*_SAME_NAME.split(), "maximum", "minimum", "where"]},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": _plain("multiply"),
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": lambda a, b: a - _divide(a, b, "floor") * b,
    "fmod": lambda a, b: a - _truncated(a / b) * b,
    "pow": _plain("power"),
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "erfc": lambda x: 1 - call("erf", x),
    "exp2": lambda x: call("power", 2, x),
    "log2": lambda x: call("log", x) / math.log(2),
    "log10": lambda x: call("log", x) / math.log(10),
    "tan": lambda x: call("sin", x) / call("cos", x),
    "atan": lambda x: call("atan2", x, 1),
    "sinh": lambda x: (call("expm1", x) - call("expm1", -x)) / 2,
    "cosh": lambda x: (call("exp", x) + call("exp", -x)) / 2,
    "round": lambda x, decimals=0: call("round", x * 10.0**decimals) / 10.0**decimals,
    "ceil": lambda x: -call("floor", -x),
    "trunc": _truncated,
    "sign": lambda x: call("less", 0, x) - call("less", x, 0),
    "sgn": lambda x: call("less", 0, x) - call("less", x, 0),
    "gelu": lambda x, approximate="none": call("gelu" if approximate == "none" else "gelu_tanh", x),
    "mish": lambda x: x * call("tanh", call("softplus", x)),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": lambda x, slope=0.01: _by_sign(x, x * slope, x),
    "_prelu_kernel": lambda x, slope: _by_sign(x, x * slope, x),
    "threshold": lambda x, least, value: call("where", call("less", least, x), x, value),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -call("softplus", -x),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "clamp": _clamp,
    "clamp_min": _plain("maximum"),
    "clamp_max": _plain("minimum"),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "logaddexp": _logaddexp,
    "nan_to_num": _nan_to_num,
    "masked_fill": lambda x, mask, value: call("where", mask, value, x),
    "eq": _plain("equal"),
    "ne": lambda a, b: 1 - call("equal", a, b),
    "lt": _plain("less"),
    "le": _plain("less_equal"),
    "gt": lambda a, b: call("less", b, a),
    "ge": lambda a, b: call("less_equal", b, a),
    "logical_not": lambda x: call("equal", x, 0),
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: call("maximum", _truth(a), _truth(b)),
    "logical_xor": lambda a, b: call("abs", _truth(a) - _truth(b)),
}
# In a loop these may change with the position, as in `total / (t + 1)`.
_TAKE_ANY_NUMBER = {"add", "sub", "rsub", "mul", "div"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
WHOLE = (torch.int32, torch.int64)
_EXACT = 1 << 24
_MOST_COMPARED = 8


def _note_compared(op: Call, arguments: tuple[Any, ...]) -> None:
    if any(op.is_labelled(each) and each.dtype in WHOLE for each in arguments):
        for each in map(torch.as_tensor, arguments):
            if not op.is_labelled(each) and each.dtype in WHOLE and each.numel() <= _MOST_COMPARED:
                op.trace.compared.update(each.reshape(-1).tolist())


def elementwise(op: Call, *arguments: Any, **options: Any) -> Labels:
    if op.name in _COMPARISONS:
        _note_compared(op, arguments)
    elif op.result.dtype in WHOLE and op.result.numel() and op.result.abs().max() > _EXACT:
        raise Refusal(f"computes with whole numbers above {_EXACT:,}, which float32 cannot hold")
    inputs: list[Traced] = []

    def leaf(argument: object) -> object:
        if not isinstance(argument, torch.Tensor) and op.name not in _TAKE_ANY_NUMBER:
            return argument
        inputs.append(op.traced(argument))  # type: ignore[arg-type]
        return Formula("copy", (len(inputs) - 1,))

    formula = _FORMULAS[op.name](*map(leaf, arguments), **options)
    if op.result.dtype == torch.bool and op.name == "add":
        formula = _truth(formula)
    return record_formula(op, formula, inputs)


RULES.update(dict.fromkeys(_FORMULAS, elementwise))


def record_formula(op: Call, formula: Formula, inputs: list[Traced]) -> Labels:
    """The formula's leaves are floats, which stand for themselves, and numbers of inputs."""
    trace, shape = op.trace, tuple(op.result.shape)
    inputs = [each.with_rank(len(shape)) for each in inputs]

    if grid := grid_for(trace, shape, inputs):
        trace.require_unmarked(*(each.labels for each in inputs))
        leaves = [grid.formula_of(each) for each in inputs]
        if op.name == "nan_to_num":  # for rows that see no key, of which a causal model has none
            return grid.record(leaves[0])
        paired = substituted(formula, lambda x: leaves[x] if isinstance(x, int) else x)
        return grid.record(as_softmax(trace, paired))

    if formula.function == "where" and op.name in ("where", "masked_fill"):
        test, *choices = (
            inputs[x.arguments[0]]
            if isinstance(x, Formula)
            else Traced(uniform(len(shape)), op.result)
            for x in formula.arguments
        )
        if test.labels.is_constant:  # a copy: what it leaves out may even be a later token
            chosen = test.values() != 0
            pairs = zip(choices[0].labels, choices[1].labels, strict=True)
            return Labels(*(compressed(np.where(chosen, a, b)) for a, b in pairs))

    def build(builder: Builder, values: list[Value]) -> Value:
        def leaf(x: float) -> Any:
            return values[x] if isinstance(x, int) else builder.constant(x)

        return interpret(formula, leaf, builder.apply)

    return record_rows(trace, inputs, [0] * len(inputs), (), build, formula)


@rule("_to_copy clone contiguous alias_copy lift_fresh_copy")
def _converted(op: Call, x: torch.Tensor, *_: object, **__: object) -> Labels:
    target, leaf = op.result.dtype, Formula("copy", (0,))
    if target == torch.bool != x.dtype:
        return record_formula(op, _truth(leaf), [op.traced(x)])
    if x.is_floating_point() and not target.is_floating_point:
        return record_formula(op, _truncated(leaf), [op.traced(x)])
    return op.shadows.read(x)


@rule("copy_")
def _copied_in(op: Call, target: torch.Tensor, source: Any, *_: object) -> Labels:
    rank = target.ndim + target.is_complex()
    return op.traced(source).labels.each(lambda array: with_rank(array, rank))


@rewrite("copy_")
def _converted_first(op: Call, target: torch.Tensor, source: Any, *_: object) -> Any:
    if op.is_labelled(source) and source.dtype != target.dtype:
        return target.copy_(source.to(target.dtype))
    return NotImplemented


@rule(
    "zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full "
    "new_empty new_empty_strided fill zero"
)
def _unrelated(op: Call, *arguments: object, **_: object) -> Labels:
    if op.name == "fill" and op.is_labelled(arguments[1]):
        return _copied_in(op, op.result, arguments[1])
    return uniform(op.result.ndim + op.result.is_complex())


@rule("isnan isinf isfinite isneginf isposinf")
def _as_in_this_run(op: Call, _: torch.Tensor) -> Labels:
    """Models test for these in case training diverged, or to find their own masks."""
    return uniform(op.result.ndim)


@rewrite("bitwise_and bitwise_or bitwise_xor bitwise_not")
def _on_truth_values(op: Call, *arguments: Any) -> Any:
    if arguments[0].dtype != torch.bool:
        return NotImplemented
    logical = getattr(torch, op.name.replace("bitwise", "logical"))
    return logical(*map(torch.as_tensor, arguments))


@rewrite("isin")
def _is_among(op: Call, x: Any, among: Any, *, invert: bool = False, **_: bool) -> Any:
    if op.is_labelled(among):
        return NotImplemented
    matches = sum(x == each for each in torch.as_tensor(among).reshape(-1).tolist())
    return matches == 0 if invert else matches > 0


@rewrite("tril triu")
def _triangle(op: Call, x: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    kept = op.op(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)
    return torch.where(kept, x, torch.zeros((), dtype=x.dtype))


def in_real_parts(op: Call, *arguments: Any, **options: Any) -> Any:
    """The complex arithmetic that rotary embeddings and diagonal state spaces use."""

    def parts(z: Any) -> tuple[Any, Any]:
        if isinstance(z, torch.Tensor) and not z.is_complex():
            return z, torch.zeros(())
        return z.real, z.imag

    match op.name:
        case "complex":
            real, imaginary = arguments
        case "polar":
            real, imaginary = arguments[0] * arguments[1].cos(), arguments[0] * arguments[1].sin()
        case "mul":
            (a, b), (c, d) = map(parts, arguments)
            real, imaginary = a * c - b * d, a * d + b * c
        case "add" | "sub" if not options:
            pairs = zip(*map(parts, arguments), strict=True)
            real, imaginary = (getattr(torch, op.name)(*pair) for pair in pairs)
        case "_to_copy" if not arguments[0].is_complex():
            real, imaginary = parts(arguments[0])
        case _:
            return NotImplemented
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))
