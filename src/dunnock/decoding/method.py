"""What sampling and beam search share: the prompt, the window on a long text, and the clock."""

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from dunnock.decoding.continuation import token_limit
from dunnock.decoding.results import Completion, Timing
from dunnock.decoding.speaker import Speaker, Task
from dunnock.decoding.window import Window
from dunnock.engine import PAGE_POSITIONS, Feed, Job, Lease, Sequence, pages_for
from dunnock.notices import notice

if TYPE_CHECKING:
    from dunnock.decoding.constraints import Constraint


class Decoding(ABC):
    job: Job

    def __init__(self, speaker: Speaker, task: Task) -> None:
        self._speaker = speaker
        self._task = task
        self._window = Window(speaker.context, task.options.overflow)
        self.prompt = self._window.visible(task.prompt)
        self._limit, self._reason_at_limit = token_limit(speaker, task)
        self._prompt_sequence: Sequence | None = None
        self._started = self._decode_started = 0.0
        self._overflowed = False

    @property
    @abstractmethod
    def completions(self) -> list[Completion]:
        """Once the job is done."""

    @property
    def prefilled(self) -> int:
        return len(self._prompt_sequence.tokens) if self._prompt_sequence else 0

    def _worst_case_pages(self, *, forks: bool) -> tuple[int, int]:
        """Pages that the prompt holds for sequences that fork from it, and those of each."""
        if not self._speaker.scheduler.pool.page_bytes:
            return 0, 0
        length = len(self.prompt) + max(self._limit - 1, 0)  # the last token is never fed
        each = pages_for(min(length, self._window.context))
        if not forks:
            return 0, each
        if length <= self._window.context:
            each -= len(self.prompt) // PAGE_POSITIONS
        return pages_for(len(self.prompt)), each

    def _prompt_feed(self, lease: Lease) -> Feed:
        if len(self.prompt) < len(self._task.prompt):
            self._note_overflow()
        asked = max(len(self.prompt) - self._task.begun, 0)
        sequence = lease.start(two_way=asked * self._speaker.two_way)
        if self._prompt_sequence is None:
            self._prompt_sequence, self._started = sequence, time.perf_counter()
        feed = Feed(sequence, self.prompt)
        self._guide(feed, self._task.constraint)
        return feed

    def _guide(self, feed: Feed, constraint: "Constraint | None") -> None:
        """Tells a rough head what to rescore. The constraint has taken all but the feed's draft."""
        if constraint and self._speaker.scheduler.rescores:
            feed.masks = constraint.masks(feed.tokens[len(feed.tokens) - feed.wanted + 1 :])

    def _begin_decoding(self) -> None:
        self._decode_started = self._decode_started or time.perf_counter()

    def _timing(self, drafted: int = 0, accepted: int = 0) -> Timing:
        if not (begun := self._decode_started):
            return Timing(0.0, 0.0)
        return Timing(begun - self._started, time.perf_counter() - begun, drafted, accepted)

    def _append(self, lease: Lease, feed: Feed, token: int) -> None:
        """After any tokens that a recurrent model has to read again, which leave it room."""
        if len(feed.sequence.tokens) < self._window.context:
            feed.tokens = [*feed.tokens, token]
        else:
            self._note_overflow()
            self._replace(lease, feed, token, reusable=False)

    def _replace(self, lease: Lease, feed: Feed, token: int, *, reusable: bool) -> None:
        """Has a new sequence read as much of the text as fits."""
        full = [*feed.sequence.tokens, token]
        feed.tokens = self._window.visible(full)
        two_way = max(feed.sequence.two_way - (len(full) - len(feed.tokens)), 0)
        lease.release(feed.sequence)
        feed.sequence = lease.start(two_way=two_way, reusable=reusable)

    def _note_overflow(self) -> None:
        if not self._overflowed and (message := self._window.notice(len(self._task.prompt))):
            notice(message)
        self._overflowed = True
