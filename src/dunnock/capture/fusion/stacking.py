"""Experts of one structure, as one chain of ops over those that are chosen."""

import numpy as np

from dunnock.capture.building.builder import Builder
from dunnock.capture.building.views import VIEWS
from dunnock.plan import Value, ops


class UnlikeError(Exception):
    """The experts are not of one structure, or their mixture is not a weighted sum."""


def require(condition: object) -> None:
    if not condition:
        raise UnlikeError


class Stacker:
    def __init__(self, builder: Builder, choices: Value) -> None:
        self._builder = builder
        self._choices = choices
        self._stacked: dict[tuple[Value, ...], Value] = {}

    def stacked(self, values: tuple[Value, ...]) -> Value:
        """`[k, *shape]`: the chosen experts' own, or `[1, *shape]` if they all share one value."""
        if values not in self._stacked:
            self._stacked[values] = self._stack(values)
        return self._stacked[values]

    def _stack(self, values: tuple[Value, ...]) -> Value:
        builder, first, k = self._builder, values[0], self._choices.size
        op = first.op
        require(all(type(x.op) is type(op) and x.shape == first.shape for x in values))
        if all(each is first for each in values):
            return builder.reshape(first, (1, *first.shape))
        if isinstance(op, ops.Constant):
            table = np.stack([x.op.array.ravel() for x in values if isinstance(x.op, ops.Constant)])
            rows = builder.lookups(table, builder.apply("to_float", self._choices))
            return builder.reshape(rows, (k, *first.shape))
        require(first.operands and len({len(each.operands) for each in values}) == 1)
        operands = [self.stacked(each) for each in zip(*(x.operands for x in values), strict=True)]
        if isinstance(op, ops.Linear):
            linears = [each.op for each in values if isinstance(each.op, ops.Linear)]
            forms = {
                (x.matrix.shape, getattr(x.matrix, "dtype", None), x.bias is None) for x in linears
            }
            require(len(forms) == 1)
            biases = [each.bias for each in linears if each.bias is not None]
            experts = ops.Experts(
                tuple(x.matrix for x in linears), np.stack(biases) if biases else None
            )
            (x,) = operands
            x = builder.reshape(x, x.shape[1:]) if x.shape[0] == 1 else x
            return Value(experts, (x, self._choices), (k, first.size))
        require(all(_same_settings(op, each.op) for each in values))
        if isinstance(op, VIEWS):
            flat = [
                np.broadcast_to(builder.elements(x), (k, *x.shape[1:])).reshape(k, -1)
                for x in operands
            ]
            elements = np.concatenate(flat, axis=1)
            elements = elements[:, np.array(op.indices)] if isinstance(op, ops.Take) else elements
            return builder.gathered(elements.reshape(k, *first.shape))
        require(isinstance(op, ops.Map | ops.Norm | ops.Reduce | ops.Softmax))
        if isinstance(op, ops.Map):
            rank = 1 + len(first.shape)
            operands = [
                builder.reshape(x, (x.shape[0], *(1,) * (rank - len(x.shape)), *x.shape[1:]))
                for x in operands
            ]
        return Value(op, tuple(operands), (max(x.shape[0] for x in operands), *first.shape))


def _same_settings(a: ops.Op, b: ops.Op) -> bool:
    return all(
        np.array_equal(x, y) if isinstance(x, np.ndarray) else x == y
        for x, y in zip(vars(a).values(), vars(b).values(), strict=True)
    )
