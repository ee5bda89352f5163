"""Checks on what a manifest holds. Each gives back its value, or raises a ValueError."""

from collections.abc import Sequence
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from dunnock.checkpoints import Tensor
from dunnock.errors import shown

T = TypeVar("T")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind) or type(value) is not kind:  # a flag is no number
        raise ValueError(f"{shown(value)} is no {kind.__name__}")
    return value


def whole(value: object, least: int = 0, limit: int = 1 << 31) -> int:
    number = typed(value, int)
    require(least <= number < limit, f"{shown(number)} is not from {least} to {limit - 1}")
    return number


def numbered(items: Sequence[T], number: object) -> T:
    return items[whole(number, 0, len(items))]


def tensor_of(tensor: Tensor, dtypes: Sequence[DTypeLike], shape: Sequence[Any] | None) -> Tensor:
    """In `shape`, None stands for any length."""
    require(tensor.dtype in dtypes, f"a tensor has the type {tensor.dtype}")
    fits = shape is None or (
        len(shape) == len(tensor.shape)
        and all(wanted in (None, got) for wanted, got in zip(shape, tensor.shape, strict=True))
    )
    require(fits, f"a tensor has the shape {list(tensor.shape)}")
    return tensor
