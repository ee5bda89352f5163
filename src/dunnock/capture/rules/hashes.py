"""Hashes of tokens. Their products outgrow float32, so they are followed up to their modulus."""

import functools
from typing import Any

import numpy as np
import torch

from dunnock.capture.building.builder import Builder
from dunnock.capture.recording.labels import Labels
from dunnock.capture.recording.rows import record_rows
from dunnock.capture.rules.call import Call, Products, rule
from dunnock.capture.rules.elementwise import WHOLE, elementwise
from dunnock.plan import Value, ops

_LARGEST_MODULUS = 1 << 22  # so that a few remainders still add up exactly


def follow(op: Call, arguments: Any, result: Any) -> None:
    """Notes that the result is a sum or an exclusive or of multiples, if it is."""
    if op.name not in ("mul", "add", "bitwise_xor", "_to_copy") or result.dtype not in WHOLE:
        return
    given = [each for each in arguments if op.is_labelled(each) and each.dtype in WHOLE]
    parts = [op.products.get(each) or Products(((each, 1),), None) for each in given]
    numbers = [each for each in arguments if type(each) is int and each >= 0]
    if op.name == "_to_copy" and parts:
        op.products[result] = parts[0]
    elif op.name == "mul" and parts and numbers and parts[0].joined_by != "bitwise_xor":
        terms = tuple((x, by * numbers[0]) for x, by in parts[0].terms)
        op.products[result] = Products(terms, parts[0].joined_by)
    elif op.name != "mul" and len(parts) == 2 and {x.joined_by for x in parts} <= {None, op.name}:
        op.products[result] = Products(parts[0].terms + parts[1].terms, op.name)


@rule("remainder")
def _hashed(op: Call, x: Any, modulus: Any) -> Labels:
    products = op.products.get(x) if isinstance(x, torch.Tensor) else None
    if products is None or type(modulus) is not int or not 0 < modulus <= _LARGEST_MODULUS:
        return elementwise(op, x, modulus)
    tensors, multipliers = zip(*products.terms, strict=True)

    def of_one(builder: Builder, integers: list[Value]) -> Value:
        def hashed(values: list[Value], by: tuple[int, ...]) -> Value:
            return builder.apply("to_float", builder.make(ops.Hash(by, modulus), values, ()))

        if products.joined_by != "add":
            return hashed(integers, multipliers)
        terms = [hashed([x], (by % modulus,)) for x, by in zip(integers, multipliers, strict=True)]
        total = functools.reduce(functools.partial(builder.apply, "add"), terms)
        return hashed([builder.integer(total)], (1,))

    def build(builder: Builder, values: list[Value]) -> Value:
        every = np.stack(np.broadcast_arrays(*map(builder.elements, values)), -1)
        return builder.join(
            [
                of_one(builder, [builder.integer(builder.gathered(np.array(x))) for x in row])
                for row in every.reshape(-1, len(values))
            ]
        )

    inputs = [op.traced(each) for each in tensors]
    return record_rows(op.trace, inputs, [0] * len(inputs), (), build, (multipliers, modulus))
