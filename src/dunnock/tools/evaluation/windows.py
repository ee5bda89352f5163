"""Cutting ids into windows that fit the context, so that each token is scored once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dunnock.decoding.speaker import Speaker
from dunnock.loading import LONGEST_CONTEXT

# A sequence keeps its ids, so even a state that never grows is started afresh now and then.
LONGEST_RECURRENT_RUN = 1 << 20


class Window(NamedTuple):
    """All its ids but the last are fed."""

    ids: list[int]
    first: int  # the place of the first that is scored
    two_way: int = 0  # how many of the first all see each other


def carries_state(speaker: Speaker) -> bool:
    """Whether it reads a text of any length at a fixed cost per token."""
    scheduler = speaker.scheduler
    is_recurrent = scheduler.slots.slot_bytes > 0 and not scheduler.pool.page_bytes
    return is_recurrent and speaker.context == LONGEST_CONTEXT


def windows(runs: Iterable[list[int]], first: int, size: int, stride: int) -> Iterator[Window]:
    """Scores the ids of these runs, joined, from the place `first` on.

    No window feeds more than `size` ids. The first scores all that it can, and each of the others
    `stride` more. The last is moved back to be full.
    """
    held: list[int] = []
    for run in runs:
        held += run
        while (end := max(size + 1, first + stride)) <= len(held):
            yield _ending_at(held, first, end, size)
            first = end
        if (spent := first - size) > 0:
            del held[:spent]
            first = size
    if first < len(held):
        yield _ending_at(held, first, len(held), size)


def _ending_at(ids: list[int], first: int, end: int, size: int) -> Window:
    start = max(end - size - 1, 0)
    return Window(ids[start:end], first - start)
