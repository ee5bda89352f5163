"""The protocol, over a user's module. It is slow, but gives what the module's own loop gives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from dunnock.backends.module.calls import Caller, Logits, State, copied
from dunnock.backends.module.comparing import one_run_serves_all_positions
from dunnock.backends.module.moving import moved
from dunnock.backends.protocol import PAGE_POSITIONS, Outputs, Span
from dunnock.backends.torch import Device, is_out_of_memory
from dunnock.errors import DunnockError
from dunnock.notices import notice
from dunnock.plan import Channel, Layout, Plan

_Result = TypeVar("_Result")
_IDS = Channel(heads=1, key_size=0, value_size=1, halves=False)


@dataclass
class _Cache:
    pages: dict[int, list[int]] = field(default_factory=dict)  # of token ids
    slots: dict[int, State] = field(default_factory=dict)


class ModuleBackend:
    """It keeps the module's state if there is a stepper, and otherwise the ids, to run them again.

    Sequences run one at a time, as a module may let the rows of a batch affect each other. `leaks`
    says that its positions are known to read later tokens.
    """

    name = "module"

    def __init__(
        self, caller: Caller, context: int, *, leaks: bool = False, device: Device | None = None
    ) -> None:
        self._caller, self._model = caller, caller.model
        self._context, self._leaks, self.device = context, leaks, device
        self._has_told_of_repeating = False
        way = "by its own steps" if self._model.stepper else "with no cache"
        self.description = f"PyTorch, {way}, {caller.threads} thread{'s' * (caller.threads > 1)}"
        if device:
            self.description = f"PyTorch on {device}, {way}"
            self._move(device)

    def _move(self, device: Device) -> None:
        """The comparisons come first, as a GPU's rounding would upset them."""
        if not self._model.stepper:
            _ = self._one_run_serves

        def move_back() -> None:
            moved(self._model, torch.device("cpu"), torch.float32)

        def move() -> None:
            try:
                model = moved(self._model, device.place, device.dtype)
                self._caller, self._model = Caller(model, self._caller.threads), model
                if model.stepper:
                    self._caller.steps([0, 0], 1)
                else:
                    self._caller.forward([0] * model.shortest)
            except Exception as error:  # as float64 gives on MPS, or NumPy within forward
                if is_out_of_memory(error):
                    raise
                raise DunnockError(
                    f"{self._model.name} runs on the CPU in float32, but not on {device}. Drop the "
                    f"device or the dtype. {error}"
                ) from error

        device.explained(move, "the model's weights", "Free some", move_back)

    def _guarded(self, work: Callable[[], _Result]) -> _Result:
        if self.device is None:
            return work()
        return self.device.explained(work, "this request", "Ask for fewer tokens, or free some")

    @property
    def layout(self) -> Layout:
        if not self._model.stepper:
            return Layout((_IDS,))
        _, state = self._guarded(lambda: self._caller.steps([], 0))
        return Layout((), (max(sum(each.nbytes for each in state) // 4, 1),))

    def compile(self, plan: Plan) -> None:
        raise TypeError("the module is its own program")

    def new_cache(self, layout: Layout, pages: int, slots: int = 0) -> _Cache:
        return _Cache()

    def copy_page(self, cache: _Cache, source: int, target: int, /) -> None:
        cache.pages[target] = cache.pages[source].copy()

    def copy_slot(self, cache: _Cache, source: int, target: int, /) -> None:
        cache.slots[target] = self._guarded(lambda: copied(cache.slots[source]))

    def run(self, program: None, cache: _Cache, step: list[Span], /) -> Outputs:
        run_span = self._stepped if self._model.stepper else self._recomputed
        rows = self._guarded(lambda: [run_span(cache, span) for span in step])
        return {"logits": np.concatenate(rows)}

    def _stepped(self, cache: _Cache, span: Span) -> Logits:
        tokens, start, _, wanted, _, slot = span
        state = cache.slots[slot] if start else None
        logits, cache.slots[slot] = self._caller.steps(tokens, wanted, start, state)
        return logits

    def _recomputed(self, cache: _Cache, span: Span) -> Logits:
        tokens, start, pages, wanted, _, _ = span
        for position, token in enumerate(tokens, start):
            page, place = divmod(position, PAGE_POSITIONS)
            cache.pages.setdefault(pages[page], [0] * PAGE_POSITIONS)[place] = token
        length = start + len(tokens)
        ids = [token for page in pages for token in cache.pages[page]][:length]
        ends, shortest = range(length - wanted + 1, length + 1), self._model.shortest
        too_short = wanted and ends[0] < shortest
        if (wanted > 1 or too_short) and self._one_run_serves:
            whole = self._caller.forward(padded := ids + [0] * (shortest - length))
            if len(whole) == len(padded):  # else it has left out those of its padding token
                return whole[length - wanted : length].copy()
        if too_short and not self._has_told_of_repeating:
            self._has_told_of_repeating = True
            notice(
                f"{self._model.name} takes no fewer than {shortest} tokens, so in front of a "
                "shorter text its first token is repeated. A longer prompt avoids that."
            )
        logits = np.empty((wanted, self._model.rows), np.float32)
        for row, end in enumerate(ends):
            logits[row] = self._caller.forward(ids[:1] * (shortest - end) + ids[:end])[-1]
        return logits

    @functools.cached_property
    def _one_run_serves(self) -> bool:
        return not self._leaks and one_run_serves_all_positions(self._caller, self._context)
