"""For indices that pretend to choose every token: which of them are truly chosen."""

import weakref
from dataclasses import dataclass, replace

import numpy as np
import torch

from dunnock.capture.recording.labels import Array


@dataclass(frozen=True)
class Guard:
    is_chosen: torch.Tensor  # [entries]
    run: int  # how many entries in a row go to one expert
    entries: Array | None  # that of each element of a storage, unless track of them was lost

    def entries_of(self, tensor: torch.Tensor) -> Array:
        assert self.entries is not None
        return _through_strides(self.entries, tensor).copy()

    def covers_runs(self, entries: Array) -> bool:
        """Code that limits an expert's capacity cuts its run short."""
        return not (np.bincount(np.unique(entries) // self.run) % self.run).any()


def _through_strides(flat: Array, tensor: torch.Tensor) -> Array:
    strides = [stride * flat.itemsize for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(flat[tensor.storage_offset() :], tensor.shape, strides)


class Guards:
    def __init__(self) -> None:
        self._guards: weakref.WeakKeyDictionary[torch.UntypedStorage, Guard]
        self._guards = weakref.WeakKeyDictionary()
        self.sorted_choices: torch.Tensor | None = None  # the latest that were sorted by expert

    def of(self, tensor: torch.Tensor) -> Guard | None:
        return self._guards.get(tensor.untyped_storage()) if self._guards else None

    def attach(self, indices: torch.Tensor, is_chosen: torch.Tensor, runs: int = 1) -> None:
        """The first axis of the indices runs over the entries."""
        self._write(indices, Guard(is_chosen, len(indices) // runs, None), np.arange(len(indices)))

    def pass_on(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """To indices that are worked out from guarded ones, element by element."""
        guard = self.of(source)
        if guard is None or self.of(result) is not None or result.is_floating_point():
            return
        entries = None if guard.entries is None else guard.entries_of(source)
        if entries is not None and entries.size == result.numel():
            self._write(result, guard, entries.reshape(result.shape))
        elif entries is not None and result.shape[:1] == source.shape[:1] == (entries.size,):
            self._write(result, guard, entries.reshape(-1))
        else:
            self._guards[result.untyped_storage()] = replace(guard, entries=None)

    def _write(self, tensor: torch.Tensor, guard: Guard, entries: Array) -> None:
        """`entries` has the tensor's first axes."""
        storage = tensor.untyped_storage()
        flat = np.zeros(storage.nbytes() // tensor.element_size(), np.int32)
        trailing = (1,) * (tensor.ndim - entries.ndim)
        _through_strides(flat, tensor)[...] = entries.reshape(entries.shape + trailing)
        self._guards[storage] = replace(guard, entries=flat)
