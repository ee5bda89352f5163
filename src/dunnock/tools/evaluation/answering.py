"""Answers to many prompts, from a batch that is kept full."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from dunnock.decoding.request import Request, submit
from dunnock.decoding.results import Completion
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import MOST_SEQUENCES
from dunnock.errors import DunnockError
from dunnock.options import resolve

_Item = TypeVar("_Item")
# Answers are taken in order, so the batch would run dry behind a long one if no more waited.
_MOST_WAITING = 8 * MOST_SEQUENCES


def without_chance(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, unless these options ask for a draw or the model searches with beams."""
    options = resolve(given, {**defaults, "temperature": 0.0})
    is_greedy = options.temperature == 0 and options.beams == 1
    return {"temperature": 0.0, **given} if is_greedy else dict(given)


def answers(
    speaker: Speaker, items: Iterable[_Item], task_of: Callable[[_Item], Task]
) -> Iterator[tuple[_Item, Completion | DunnockError]]:
    """In order. An item that fails has its error in its place, and the rest go on."""
    waiting: deque[tuple[_Item, Request | DunnockError]] = deque()

    def take() -> tuple[_Item, Completion | DunnockError]:
        item, request = waiting[0]
        try:
            outcome = request.result() if isinstance(request, Request) else request
        except DunnockError as error:
            outcome = error
        waiting.popleft()
        return item, outcome

    try:
        for item in items:
            try:
                waiting.append((item, submit(Request(speaker, task_of(item), streamed=False))))
            except DunnockError as error:
                waiting.append((item, error))
            if len(waiting) > _MOST_WAITING:
                yield take()
        while waiting:
            yield take()
    finally:
        for _, request in waiting:
            if isinstance(request, Request):
                request.cancel()
