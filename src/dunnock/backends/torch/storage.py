"""Pages or slots on a device, which take memory only as they are used."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from dunnock.backends.torch.devices import Device, UnlessOutOfMemory

SPARE = 0
"""The place that belongs to no sequence, for padding to use."""

_FIRST_BYTES = 32 << 20

Part = tuple[tuple[int, ...], torch.dtype]


class Store:
    """Each tensor holds one part, a channel or a state, of everything: `[places, *shape]`.

    The engine's numbers get places in the order in which they are first used. The tensors double
    when they are full. That moves them, which `moves` counts, as a recording holds their addresses.
    """

    def __init__(self, device: Device, parts: Sequence[Part], limit: int) -> None:
        self._device, self._parts, self._most = device, parts, limit + 1
        self.has_parts = bool(parts)
        self.places: dict[int, int] = {}
        self.moves = 0
        self._parked: dict[int, list[Tensor]] = {}  # in the host's memory
        self.tensors: list[Tensor] = []
        each = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
        self._first = _FIRST_BYTES // max(each, 1)
        self._capacity = 1

    def admit(self, numbers: Collection[int]) -> None:
        """Gives each a place."""
        new = sorted(set(numbers).difference(self.places)) if self._parts else []
        if not new:
            return
        if new[0] < 0 or new[-1] >= self._most - 1:
            raise ValueError("a page or slot lies outside the cache")
        if (needed := 1 + len(self.places) + len(new)) > self._capacity:
            self._grow(needed)
        for number in new:
            place = 1 + len(self.places)
            if number in self._parked:
                for tensor, saved in zip(self.tensors, self._parked[number], strict=True):
                    tensor[place].copy_(saved)
                del self._parked[number]
            self.places[number] = place

    def _grow(self, needed: int) -> None:
        with UnlessOutOfMemory():
            return self._resize(min(max(needed, 2 * self._capacity, self._first), self._most))
        return self._resize(min(needed + needed // 8, self._most))

    def _resize(self, capacity: int) -> None:
        """One tensor at a time, so that the cache is never held twice."""
        self.moves += 1
        used = 1 + len(self.places)
        self._capacity = used  # all that is sure, if memory runs out midway
        for index, (shape, dtype) in enumerate(self._parts):
            resized = torch.empty(capacity, *shape, dtype=dtype, device=self._device.place)
            if index == len(self.tensors):
                resized[SPARE].zero_()
                self.tensors.append(resized)
            else:
                resized[:used] = self.tensors[index][:used]
                self.tensors[index] = resized
                self._device.release_memory()
        self._capacity = capacity

    def copy(self, source: int, target: int) -> None:
        if self.tensors:
            sources, targets = (
                [tensor[self.places[number]] for tensor in self.tensors]
                for number in (source, target)
            )
            torch._foreach_copy_(targets, sources)  # on CUDA, one launch for all layers

    def park(self) -> None:
        """Frees the device. Whatever is used again comes back from the host.

        Only the engine knows what is still wanted, and it may hand out any number again. Without
        this, a cache that had filled the device once would fail every later request.
        """
        copies = [tensor[: 1 + len(self.places)].cpu() for tensor in self.tensors]
        for number, place in self.places.items():
            self._parked[number] = [each[place].clone() for each in copies]
        self.moves += 1
        self.places, self._capacity = {}, 1
        self.tensors = []
