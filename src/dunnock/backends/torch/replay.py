"""Decoding steps, recorded once for each bucket and then replayed."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dunnock.backends.torch.batching import MOST_REPLAYED, Shape
from dunnock.backends.torch.devices import Device, Work, is_out_of_memory
from dunnock.backends.torch.frames import Batch
from dunnock.backends.torch.program import Program
from dunnock.backends.torch.storage import Store
from dunnock.notices import notice

Inputs = Mapping[str, NDArray[Any]]


class _Recording(NamedTuple):
    inputs: Mapping[str, Tensor]
    replay: Work


class Replays:
    """A recording reads and writes fixed addresses: its inputs, the cache and the outputs.

    It keeps nothing else between runs, which is why all can share their working memory.
    """

    def __init__(self, device: Device, pages: Store, slots: Store) -> None:
        self._device, self._pages, self._slots = device, pages, slots
        self._can_record, self._has_told = True, False
        self.clear()

    def clear(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._outputs: dict[Program, dict[str | None, Tensor]] = {}
        self._moves = self._pages.moves, self._slots.moves

    def run(
        self, program: Program, shape: Shape, dosed: frozenset[int], inputs: Inputs
    ) -> Mapping[str | None, Tensor]:
        """The outputs have spare rows, and hold until the next run."""
        if self._moves != (self._pages.moves, self._slots.moves):
            self.clear()
        if (key := (program, shape, dosed, *inputs)) not in self._recordings:
            self._recordings[key] = self._record(program, shape, dosed, inputs)
        recording = self._recordings[key]
        for name, array in inputs.items():
            recording.inputs[name].copy_(torch.from_numpy(array))
        recording.replay()
        return self._outputs[program]

    def _record(
        self, program: Program, shape: Shape, dosed: frozenset[int], like: Inputs
    ) -> _Recording:
        device, pages, slots = self._device, self._pages, self._slots
        if program not in self._outputs:
            self._outputs[program] = {
                name: torch.empty(MOST_REPLAYED, size, dtype=torch.float32, device=device.place)
                for name, size in program.sizes.items()
            }
        outputs = self._outputs[program]
        # Zeros are all padding, so a rehearsal changes no sequence's pages or state.
        inputs = {name: device.tensor(np.zeros_like(array)) for name, array in like.items()}

        def work() -> None:
            batch = Batch(shape, inputs, dosed, pages.tensors, slots.tensors)
            for name, rows in program.run(batch).items():
                outputs[name][: len(rows)].copy_(rows)

        if not self._can_record:
            return _Recording(inputs, work)
        work()  # libraries set themselves up on first use, in ways that cannot be recorded
        try:
            return _Recording(inputs, device.record(work))
        except RuntimeError as error:
            # If memory was short, the rehearsal still fitted, and so may another bucket's graph.
            self._can_record = is_out_of_memory(error)
            self._tell("too little memory" if self._can_record else str(error))
        device.release_memory()
        return _Recording(inputs, work)

    def _tell(self, cause: str) -> None:
        if not self._has_told:
            self._has_told = True
            cause = cause.strip().partition("\n")[0]
            notice(
                f"A decoding step could not be captured as a CUDA graph ({cause}). It runs "
                "eagerly instead, which gives the same results more slowly."
            )
