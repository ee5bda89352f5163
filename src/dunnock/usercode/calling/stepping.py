"""A module's own way to run one token over carried state."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dunnock.errors import DunnockError
from dunnock.usercode.calling.conventions import (
    POSITION,
    STATE,
    Call,
    calls,
    initial_states,
    layouts,
    parameters_after_ids,
)
from dunnock.usercode.calling.prober import Prober, Reading, Way, agree, difference
from dunnock.usercode.guard import user_code
from dunnock.usercode.model import Stepper

_STEPS = ("step", "forward_step", "decode_step", "forward_one", "forward_token", "recurrent_step")
_LENGTH = 12
_TOLERANCE = 2e-3  # of the largest logit: a parallel form and a recurrence round differently

_Fill = Callable[[torch.Tensor], torch.Tensor]


def _identity_like(state: torch.Tensor) -> torch.Tensor:
    is_square = state.dim() > 1 and state.shape[-1] == state.shape[-2]
    return torch.zeros_like(state) + (torch.eye(state.shape[-1]) if is_square else 0)


# What a sum, a product of matrices and a product of numbers start from.
_FILLS: tuple[_Fill, ...] = (torch.zeros_like, _identity_like, torch.ones_like)


class _Recurrence:
    """One guess at it: a call, the arguments that carry the state, and the state to start from."""

    def __init__(self, prober: Prober, call: Call, names: list[str], start: list[Any]) -> None:
        self._call, self._names = call, names
        self._leaves, self._tree = pytree.tree_flatten(start)
        self._shapes = [each.shape for each in self._leaves if torch.is_tensor(each)]
        parameters = parameters_after_ids(call.function)
        self._positions = [each.name for each in parameters if POSITION.fullmatch(each.name)]
        ids, state = prober.ids(1), self.initial()
        result = prober.run(self._called, ids, state, 0)
        reading = prober.reading(result, 1)
        if reading is None or not self._shapes:
            raise DunnockError("It is no step.")
        self.reading: Reading = reading
        # The new state follows the logits, or else the old one has been written to.
        self._returned = _state_keys(result, reading, len(names))

    def initial(self) -> list[torch.Tensor]:
        return [each.clone() for each in self._leaves if torch.is_tensor(each)]

    def _arguments(self, state: list[torch.Tensor]) -> Any:
        tensors = iter(state)
        leaves = [next(tensors) if torch.is_tensor(each) else each for each in self._leaves]
        return pytree.tree_unflatten(leaves, self._tree)

    def _called(self, ids: torch.Tensor, state: list[torch.Tensor], position: int) -> Any:
        return self._passed(ids, self._arguments(state), position)

    def _passed(self, ids: torch.Tensor, arguments: Any, position: int) -> Any:
        named = dict(zip(self._names, arguments, strict=True))
        return self._call(ids, **named, **dict.fromkeys(self._positions, position))

    def step(
        self, ids: torch.Tensor, state: list[torch.Tensor], position: int
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        arguments = self._arguments(state)
        with user_code():
            result = self._passed(ids, arguments, position)
            new = _picked(result, self._returned) if self._returned else arguments
            tensors = [each for each in pytree.tree_leaves(new) if torch.is_tensor(each)]
            if [each.shape for each in tensors] != self._shapes:
                raise DunnockError("The model's state changed its shape. Use --backend module.")
            return self.reading.of(result), tensors

    @property
    def stepper(self) -> Stepper:
        return Stepper(self.initial, self.step)


def way_of(stepper: Stepper) -> Way:
    width = stepper.logits(torch.zeros(1, 1, dtype=torch.long)).shape[1]
    return Way(stepper.logits, Reading((), width, is_transposed=False, all_positions=True))


def _state_keys(result: Any, reading: Reading, count: int) -> list[Any]:
    if not reading.path:
        return []
    if isinstance(result, tuple | list):
        keys = [index for index, each in enumerate(result) if _holds_state(each)]
        fields = getattr(result, "_fields", range(len(result)))
        return [index for index in keys if fields[index] != reading.path[0]][:count]
    parts = result if isinstance(result, dict) else getattr(result, "__dict__", {})
    return [key for key in parts if STATE.fullmatch(str(key)) and _holds_state(parts[key])][:count]


def _holds_state(value: object) -> bool:
    return any(torch.is_tensor(each) and each.dim() for each in pytree.tree_leaves(value))


def _picked(result: Any, keys: list[Any]) -> list[Any]:
    parts = result if isinstance(result, tuple | list | dict) else vars(result)
    return [parts[key] for key in keys]


def _recurrences(prober: Prober, function: Any) -> Iterator[_Recurrence]:
    module, parameters = prober.module, parameters_after_ids(function)
    names = [each.name for each in parameters if STATE.fullmatch(each.name) or each.name == "c"]
    names = [name for name in names if not name.startswith(("use_", "return_", "output_"))]
    if not names:
        return
    for layout in layouts(module):
        call = next(calls(module, function, layout))
        for make in _starts(prober, call, names):
            with contextlib.suppress(DunnockError):
                start = prober.run(make)
                start = [start] if len(names) == 1 else list(start or ())
                if len(start) == len(names):
                    yield _Recurrence(prober, call, names, start)


def _starts(prober: Prober, call: Call, names: list[str]) -> Iterator[Callable[[], Any]]:
    """What the module offers, and then blanks in the shape of any state that it returns."""
    own = list(initial_states(prober.module))
    yield from own

    def filled(result: Any, length: int, fill: _Fill) -> list[Any]:
        reading = prober.reading(result, length)
        state = _picked(result, _state_keys(result, reading, len(names))) if reading else []
        return list(pytree.tree_map_only(torch.Tensor, fill, state))

    def as_start(state: list[Any]) -> Any:
        return state[0] if len(names) == 1 else state

    def in_place_of(make: Callable[[], Any], fill: _Fill) -> Any:
        """A start with None in it has no shape to keep. This one must give the same logits."""
        ids, start = prober.ids(1), make()
        start = [start] if len(names) == 1 else start or [None] * len(names)
        result = call(ids, **dict(zip(names, start, strict=True)))
        reading, state = prober.reading(result, 1), filled(result, 1, fill)
        if not reading:
            raise DunnockError("It is no step.")
        expected = reading.of(result).clone()
        again = call(ids, **dict(zip(names, state, strict=True)))
        if not agree(expected, reading.of(again), _TOLERANCE):
            raise DunnockError("It starts from another state.")
        return as_start(filled(result, 1, fill))

    def zeros_after(function: Callable[..., Any], length: int) -> Any:
        return as_start(filled(function(prober.ids(length)), length, torch.zeros_like))

    for make, fill in itertools.product([lambda: None, *own], _FILLS):
        yield functools.partial(in_place_of, make, fill)
    others = (getattr(prober.module, "forward_with_states", None), prober.module)
    for function in (each for each in others if each is not None and each != call.function):
        yield functools.partial(zeros_after, function, 1)
        yield functools.partial(zeros_after, function, prober.length)
    if prober.needs_long_texts:
        blanks: dict[str, Any] = dict.fromkeys(names)
        stateless = functools.partial(call, **blanks)
        yield functools.partial(zeros_after, stateless, prober.length)


def find_stepper(
    prober: Prober,
    logits: Callable[[torch.Tensor], torch.Tensor],
    context: int | None,
    length: int | None = None,
) -> tuple[Stepper | None, float | None]:
    """One that agrees with `logits`; and how far a `step` method is from them, if there is one.

    `length` is one that `logits` takes, if it does not take any.
    """
    module = prober.module
    ids = prober.ids(length or min(_LENGTH, context or _LENGTH), seed=1)
    expected, gaps = None, []
    for function in (*_step_methods(module), module):
        for recurrence in _recurrences(prober, function):
            with contextlib.suppress(DunnockError):
                expected = prober.run(logits, ids) if expected is None else expected
                stepped = prober.run(recurrence.stepper.logits, ids)[-len(expected) :]
                if stepped.shape != expected.shape:
                    continue
                gap = difference(expected, stepped)
                if agree(expected, stepped, _TOLERANCE):
                    return recurrence.stepper, gap
                if function is not module:
                    gaps.append(gap)
    return None, min(gaps, default=None)


def looped(prober: Prober) -> Stepper | None:
    """For a module that only ever takes one token."""
    for function in (prober.module, *_step_methods(prober.module)):
        for recurrence in _recurrences(prober, function):
            with contextlib.suppress(DunnockError):
                prober.run(recurrence.stepper.logits, prober.ids(3))
                return recurrence.stepper
    return None


def _step_methods(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [each for name in _STEPS if callable(each := getattr(module, name, None))]
