"""Sampling as a decoding method: prefill once, fork, and advance the samples together."""

import time
from collections.abc import Callable

from dunnock.decoding.continuation import Continuation, token_limit
from dunnock.decoding.results import Chunk, Completion, Timing
from dunnock.decoding.speaker import Speaker, Task
from dunnock.decoding.window import Window
from dunnock.engine import (
    MOST_SEQUENCES,
    PAGE_POSITIONS,
    Feed,
    Job,
    Lease,
    Method,
    Sequence,
    pages_for,
)
from dunnock.notices import notice


class Sampling:
    def __init__(self, speaker: Speaker, task: Task, emit: Callable[[Chunk], None] | None) -> None:
        self._speaker = speaker
        self._task = task
        self._emit = emit
        self._window = Window(speaker.context, task.options.overflow)
        self.prompt = self._window.visible(task.prompt)
        self._prompt_sequence: Sequence | None = None
        self._prefill_seconds = 0.0
        self._decode_started: float | None = None
        self._overflowed = False
        self._begun = 0
        self._lanes: list[tuple[Continuation, Feed]] = []
        self._unfinished: dict[int, Continuation] = {}
        self._completions: dict[int, Completion] = {}

        shared, each = self._worst_case_pages()
        scheduler, samples = speaker.scheduler, task.options.samples
        scheduler.check_room(shared + each, min(samples, 2))
        # Samples that do not fit in the cache, or in a step, wait for earlier ones to end.
        lanes = min(samples, MOST_SEQUENCES)
        if each:
            lanes = min(lanes, (scheduler.pool.limit - shared) // each)
        if scheduler.slots.needed_for(samples) > scheduler.slots.limit:
            lanes = min(lanes, scheduler.slots.limit - 1)  # the prompt keeps one meanwhile
        self._most_lanes = lanes
        self.job = Job(
            self._run, shared + lanes * each, lanes, self._complete_all, parked=int(lanes < samples)
        )

    @property
    def prefilled(self) -> int:
        return len(self._prompt_sequence.tokens) if self._prompt_sequence else 0

    @property
    def completions(self) -> list[Completion]:
        return [self._completions[sample] for sample in range(self._task.options.samples)]

    def _worst_case_pages(self) -> tuple[int, int]:
        """Pages that the prompt holds while samples remain to be forked, and pages per sample."""
        if not self._speaker.scheduler.pool.page_bytes:
            return 0, 0
        limit, _ = token_limit(self._speaker, self._task)
        length = len(self.prompt) + max(limit - 1, 0)  # the last token is never fed
        each = pages_for(min(length, self._window.context))
        if self._task.options.samples == 1:
            return 0, each
        if length <= self._window.context:
            each -= len(self.prompt) // PAGE_POSITIONS
        return pages_for(len(self.prompt)), each

    def _run(self, lease: Lease) -> Method:
        if not token_limit(self._speaker, self._task)[0]:
            return
        if len(self.prompt) < len(self._task.prompt):
            self._note_overflow()
        started = time.perf_counter()
        self._prompt_sequence = lease.start(two_way=len(self.prompt) * self._speaker.two_way)
        prompt = Feed(self._prompt_sequence, self.prompt)
        yield [prompt]
        self._decode_started = time.perf_counter()
        self._prefill_seconds = self._decode_started - started

        context = self._window.context
        while lanes := self._fill_lanes(lease, prompt):
            feeds = [feed for _, feed in lanes]
            all_going = True
            while all_going:
                yield feeds
                for continuation, feed in lanes:
                    token = continuation.advance(feed)
                    if token is None:
                        self._complete(continuation)
                        lease.release(feed.sequence)
                        all_going = False
                    elif len(feed.sequence.tokens) < context:
                        feed.tokens = [token]
                    else:
                        self._restart(lease, feed, token)

    def _fill_lanes(self, lease: Lease, prompt: Feed) -> list[tuple[Continuation, Feed]]:
        """The samples that are still going, and as many new ones as there is room for."""
        lanes = self._lanes = [lane for lane in self._lanes if not lane[0].finish_reason]
        samples = self._task.options.samples
        while self._begun < samples and len(lanes) < self._most_lanes:
            continuation = self._begin()
            if (token := continuation.advance(prompt)) is None:
                self._complete(continuation)
                continue
            last = self._begun == samples
            feed = Feed(prompt.sequence if last else lease.fork(prompt.sequence), [token])
            if len(self.prompt) == self._window.context:
                self._restart(lease, feed, token)
            lanes.append((continuation, feed))
        if self._begun == samples:
            prompt.outputs = {}  # they are a whole step's, and every job would hold another's
        return lanes

    def _restart(self, lease: Lease, feed: Feed, token: int) -> None:
        """Replaces a full sequence. Positions begin again, so its cache cannot be kept."""
        self._note_overflow()
        full = [*feed.sequence.tokens, token]
        feed.tokens = self._window.visible(full)
        two_way = max(feed.sequence.two_way - (len(full) - len(feed.tokens)), 0)
        lease.release(feed.sequence)
        feed.sequence = lease.start(two_way=two_way, reusable=False)

    def _note_overflow(self) -> None:
        if not self._overflowed and (message := self._window.notice(len(self._task.prompt))):
            notice(message)
        self._overflowed = True

    def _begin(self) -> Continuation:
        continuation = Continuation(self._speaker, self._task, self._begun, self._emit)
        self._unfinished[self._begun] = continuation
        self._begun += 1
        return continuation

    def _complete(self, continuation: Continuation) -> None:
        del self._unfinished[continuation.sample]
        decoding = time.perf_counter() - self._decode_started if self._decode_started else 0.0
        timing = Timing(self._prefill_seconds, decoding)
        self._completions[continuation.sample] = continuation.complete(timing)

    def _complete_all(self) -> None:
        for continuation in list(self._unfinished.values()):
            self._complete(continuation)
        while self._begun < self._task.options.samples:
            self._complete(self._begin())
