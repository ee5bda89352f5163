"""The rules against PyTorch's own schemas. A misfit would only show as a needless fallback."""

import functools
import inspect

import torch

from dunnock.capture.rules import REWRITES, RULES
from dunnock.capture.rules.elementwise import _FORMULAS

TAKEN_APART_FIRST = {"var.dim", "std.dim", "var_mean.dim", "std_mean.dim"}
ONLY_ON_CUDA = {"mm.dtype", "bmm.dtype", "addmm.dtype", "baddbmm.dtype"}
REFUSED = {"scatter.reduce", "scatter.value_reduce", "prod.default", "sub.Scalar"}


def misfits(name, function):
    """The overloads whose arguments it cannot take, with their defaults or without."""
    packet = getattr(torch.ops.aten, name)
    for overload in packet.overloads():
        op = getattr(packet, overload)
        arguments = op._schema.arguments
        is_for_scripts = not torch._C._dispatch_has_kernel(op.name())
        if is_for_scripts or "name" in overload.lower() or any(each.is_out for each in arguments):
            continue
        positional = [each for each in arguments if not each.kwarg_only]
        required = [each for each in positional if not each.has_default_value()]
        named = {each.name: None for each in arguments if each.kwarg_only}
        try:
            for given in (positional, required):
                inspect.signature(function).bind(*given, **named)
        except TypeError:
            yield f"{name}.{overload}"


def test_each_rule_takes_what_its_op_is_given():
    rules = [*RULES.items(), *REWRITES.items()]
    every = [*_FORMULAS.items(), *((name, functools.partial(rule, None)) for name, rule in rules)]
    found = {misfit for name, function in every for misfit in misfits(name, function)}
    assert found - TAKEN_APART_FIRST - ONLY_ON_CUDA == REFUSED
