"""The logits of many windows, a block at a time. Short windows share their steps."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding.sampler import unsound_logits
from dunnock.decoding.speaker import Speaker
from dunnock.engine import MOST_SEQUENCES, Feed, Job, Lease, Method
from dunnock.tools.evaluation.windows import Window

_BLOCK_BYTES = 32 << 20
_MOST_ROWS = 256
_MOST_FED = 2048  # by the windows of one group, which all hold their cache until its end


class Block(NamedTuple):
    """One model's predictions of consecutive tokens of one window."""

    tokens: list[int]
    logits: NDArray[np.float32]
    logprobs: NDArray[np.float64]  # of those tokens

    @property
    def is_greedy(self) -> bool:
        return bool((self.logits.argmax(axis=1) == self.tokens).all())


def predictions(
    speakers: Sequence[Speaker], windows: Iterable[Window]
) -> Iterator[tuple[Block, ...]]:
    """In order, with a block of the same tokens from each model. None is computed far ahead."""
    rows = min(max(_BLOCK_BYTES // (4 * speakers[0].rows), 1), _MOST_ROWS)
    for group in _groups(speakers, windows, rows):
        with contextlib.ExitStack() as stack:
            each = [stack.enter_context(_running(speaker, group, rows)) for speaker in speakers]
            yield from zip(*each, strict=True)


def _groups(
    speakers: Sequence[Speaker], windows: Iterable[Window], rows: int
) -> Iterator[list[Window]]:
    """Windows that together want no more than a block's rows, or else one alone."""
    schedulers = [speaker.scheduler for speaker in speakers]
    slots = [each.slots.limit for each in schedulers if each.slots.slot_bytes]
    most_pages = min(each.pool.limit for each in schedulers)
    limits = np.array([rows, _MOST_FED, min([MOST_SEQUENCES, *slots]), most_pages])
    group: list[Window] = []
    taken = np.zeros_like(limits)
    for window in windows:
        fed = len(window.ids) - 1
        needs = (fed + 1 - window.first, fed, 1, schedulers[0].pool.needed_for(fed))
        if group and (taken + needs > limits).any():
            yield group
            group, taken = [], np.zeros_like(limits)
        group.append(window)
        taken += needs
    if group:
        yield group


@contextlib.contextmanager
def _running(speaker: Speaker, group: list[Window], rows: int) -> Iterator[Iterator[Block]]:
    scheduler = speaker.scheduler
    ready: list[Block] = []

    def method(lease: Lease) -> Method:
        sequences = [lease.start(two_way=window.two_way) for window in group]
        for done in range(0, max(len(w.ids) - w.first for w in group), rows):
            feeds = []
            for (ids, first, _), sequence in zip(group, sequences, strict=True):
                tokens = ids[first + done : first + done + rows]
                fed = ids[len(sequence.tokens) : first + done + len(tokens) - 1]
                feeds.append((tokens, Feed(sequence, fed, len(tokens))))
            yield [feed for _, feed in feeds]
            ready.extend(_block(speaker, *each) for each in feeds)

    def blocks() -> Iterator[Block]:
        while True:
            scheduler.drive(lambda: ready or job.done)
            if job.error:
                raise job.error
            if not ready:
                return
            yield ready.pop(0)

    pages = sum(scheduler.pool.needed_for(len(window.ids) - 1) for window in group)
    job = Job(method, pages, len(group))
    try:
        scheduler.submit(job)
        yield blocks()
    finally:
        scheduler.cancel(job)


def _block(speaker: Speaker, tokens: list[int], feed: Feed) -> Block:
    logits = feed.output("logits")[:, : speaker.vocabulary]
    totals = np.array([speaker.isa.log_sum_exp(row) for row in logits])
    if not np.isfinite(totals).all():
        raise unsound_logits()
    return Block(tokens, logits, logits[np.arange(len(tokens)), tokens] - totals)
