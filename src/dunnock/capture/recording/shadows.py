"""Labels kept for each storage, and read through a tensor's own strides.

Views, transposes, splits and writes through a view then need no rule at all.
"""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from dunnock.capture.recording.labels import CONSTANT, Array, Labels, compressed, uniform
from dunnock.capture.refusal import Refusal


@dataclass
class _Shadow:
    shape: tuple[int, ...]  # of the storage, taken as a contiguous array
    labels: Labels
    element_size: int
    writable: bool = False  # flat, with a number for every element, and shared with nothing


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _storage_order(tensor: torch.Tensor) -> list[int] | None:
    """The order of axes in which the tensor is its whole storage, if there is one."""
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    whole = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    return order if whole and tensor.permute(order).is_contiguous() else None


def _steps(tensor: torch.Tensor) -> list[Array]:
    """Arrays that add up to the place of each element in its storage."""
    steps = [np.full((1,) * tensor.ndim, tensor.storage_offset())]
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if length > 1 and stride:
            shape = [length if other == axis else 1 for other in range(tensor.ndim)]
            steps.append(np.arange(0, length * stride, stride).reshape(shape))
    return steps


def _places(tensor: torch.Tensor, shape: tuple[int, ...]) -> list[list[Array]]:
    """For each axis of the storage, arrays that add up to each element's index along it."""
    steps = _steps(tensor)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    places = []
    for length, stride in zip(shape, strides, strict=True):
        digits = [step // stride % length for step in steps]
        largest = [digit.max() for digit in digits]
        if sum(largest) >= length:  # one axis carries into the next, so they cannot be kept apart
            whole = sum(steps[1:], steps[0])
            return [[whole // each % limit] for limit, each in zip(shape, strides, strict=True)]
        places.append(
            [digits[0], *(d for d, most in zip(digits[1:], largest[1:], strict=True) if most)]
        )
    return places


class Shadows:
    def __init__(self) -> None:
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow]
        self._shadows = weakref.WeakKeyDictionary()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._shadows

    def has_labels(self, tensor: torch.Tensor) -> bool:
        return tensor in self and not self.read(tensor).is_constant

    def read(self, tensor: torch.Tensor) -> Labels:
        """A complex tensor has one more axis, of real and imaginary parts."""
        tensor = _as_real(tensor)
        if tensor not in self or not tensor.numel():
            return uniform(tensor.ndim)
        shadow = self._shadows[tensor.untyped_storage()]
        if shadow.element_size != tensor.element_size():
            raise Refusal("reads the bits of one type as another")
        long_axes = [axis for axis, length in enumerate(tensor.shape) if length > 1]
        same = tensor.is_contiguous() and shadow.shape == tuple(tensor.shape[a] for a in long_axes)
        if same and not shadow.writable:
            short_axes = tuple(axis for axis in range(tensor.ndim) if axis not in long_axes)
            return shadow.labels.each(lambda array: np.expand_dims(array, short_axes))
        places = _places(tensor, shadow.shape)

        def seen(array: Array) -> Array:
            if array.size == 1:
                return array.reshape((1,) * tensor.ndim)
            indices = (
                sum(place[1:], place[0]) if length > 1 else 0
                for place, length in zip(places, array.shape, strict=True)
            )
            return compressed(np.asarray(array[tuple(indices)]))

        return shadow.labels.each(seen)

    def write(self, tensor: torch.Tensor, labels: Labels) -> None:
        tensor = _as_real(tensor)
        storage = tensor.untyped_storage()
        if not tensor.numel() or (labels.is_constant and storage not in self._shadows):
            return
        if (order := _storage_order(tensor)) is not None:
            long_axes = [axis for axis in order if tensor.shape[axis] > 1]
            ordered = labels.each(
                lambda array: array.transpose(order).reshape([array.shape[a] for a in long_axes])
            )
            shape = tuple(tensor.shape[axis] for axis in long_axes)
            self._shadows[storage] = _Shadow(shape, ordered, tensor.element_size())
            return
        shadow = self._flattened(storage, tensor.element_size())
        steps = _steps(tensor)
        places = sum(steps[1:], steps[0])
        for whole, part in zip(shadow.labels, labels, strict=True):
            whole[places] = part

    def _flattened(self, storage: torch.UntypedStorage, element_size: int) -> _Shadow:
        """The shadow with a number for every element, so that a part of it can change."""
        size = storage.nbytes() // element_size
        shadow = self._shadows.get(storage)
        if shadow is None:
            flat = Labels(*np.full((3, size), CONSTANT))
        elif shadow.writable:
            return shadow
        else:
            flat = shadow.labels.each(lambda array: np.broadcast_to(array, shadow.shape).flatten())
        self._shadows[storage] = _Shadow((size,), flat, element_size, writable=True)
        return self._shadows[storage]
