"""Rotary embeddings: each element is the sum of two others, each times a table by position."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dunnock.capture.building.builder import Builder, array_of, function_of
from dunnock.capture.building.views import VIEWS
from dunnock.capture.recording.labels import Array
from dunnock.plan import Floats, Value, ops


class _Term(NamedTuple):
    elements: Array  # [heads, turned]
    factors: Array  # [positions, turned]


def as_rope(builder: Builder, value: Value) -> Value | None:
    is_sum = function_of(value) in ("add", "subtract")
    if len(value.shape) not in (1, 2) or not (is_sum or isinstance(value.op, VIEWS)):
        return None
    elements = np.atleast_2d(builder.elements(value))
    if not _is_turned(builder, elements[:1, :1]).all():
        return None
    turned = _is_turned(builder, elements)
    count = int(turned[0].sum())
    if count % 2 or (turned != (np.arange(turned.shape[1]) < count)).any():
        return None
    _, a, b = _arguments(builder, elements[:, :count], ("add", "subtract"))
    subtracts, _, _ = _arguments(builder, elements[:, :count], ("subtract",))
    first, second = _term(builder, a), _term(builder, b)
    if first is None or second is None or (subtracts != subtracts[0]).any():
        return None
    second = _Term(second.elements, np.where(subtracts[0], -second.factors, second.factors))

    for op in (ops.Rope(adjacent=False), ops.Rope(adjacent=True)):
        low, high = op.partners(count // 2)
        for own, other in ((first, second), (second, first)):
            # The low result is `x cos - y sin`, and the high one `x sin + y cos` in either order.
            x, y = own.elements[:, low], other.elements[:, low]
            cos, sin = own.factors[:, low], -other.factors[:, low]
            if any(
                np.array_equal(of_x.elements[:, high], x)
                and np.array_equal(of_y.elements[:, high], y)
                and np.array_equal(of_x.factors[:, high], sin)
                and np.array_equal(of_y.factors[:, high], cos)
                for of_x, of_y in ((first, second), (second, first))
            ):
                before = elements.copy()
                before[:, low], before[:, high] = x, y
                tables = [builder.broadcast(builder.by_position(t), low.shape) for t in (cos, sin)]
                rope = builder.make(op, [builder.gathered(before), *tables], before.shape)
                return builder.reshape(rope, value.shape)
    return None


def _arguments(builder: Builder, elements: Array, functions: Collection[str]) -> tuple[Array, ...]:
    """A mask of the elements that one of these functions computes, and its two arguments."""
    mask, arguments = np.zeros(elements.shape, bool), [elements.copy(), elements.copy()]
    for source, own, indices in builder.sources(elements):
        if function_of(source) in functions:
            mask |= own
            for argument, operand in zip(arguments, source.operands, strict=True):
                spread = np.broadcast_to(builder.elements(operand), source.shape)
                argument[own] = spread.flat[indices]
    return mask, *arguments


def _table_of(source: Value) -> Floats | None:
    match source:
        case Value(ops.Lookup(Floats() as table), [Value(ops.Input("position"))]):
            return table
    return None


def _is_tabled(builder: Builder, elements: Array) -> Array:
    mask = np.zeros(elements.shape, bool)
    for source, own, _ in builder.sources(elements):
        mask[own] = _table_of(source) is not None
    return mask


def _is_turned(builder: Builder, elements: Array) -> Array:
    mask, *terms = _arguments(builder, elements, ("add", "subtract"))
    for term in terms:
        is_product, a, b = _arguments(builder, term, ("multiply",))
        mask = mask & is_product & (_is_tabled(builder, a) != _is_tabled(builder, b))
    return mask


def _term(builder: Builder, products: Array) -> _Term | None:
    _, a, b = _arguments(builder, products, ("multiply",))
    tabled = _is_tabled(builder, a)
    elements, entries = np.where(tabled, b, a), np.where(tabled, a, b)
    # `rotate_half` negates before it multiplies.
    is_product, plain, by = _arguments(builder, elements, ("multiply",))
    negated = np.zeros(elements.shape, bool)
    for source, own, indices in builder.sources(by):
        if (array := array_of(source)) is not None:
            negated[own] = is_product[own] & (array.flat[indices] == -1)
    if (entries != entries[0]).any() or (negated != negated[0]).any():
        return None
    factors = np.empty((builder.length, entries.shape[1]), np.float32)
    for source, own, indices in builder.sources(entries[0]):
        table = _table_of(source)
        assert table is not None
        factors[:, own] = table.read(0, builder.length)[:, indices]
    return _Term(np.where(negated, plain, elements), np.where(negated[0], -factors, factors))
