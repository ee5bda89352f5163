"""Sampling as a decoding method: prefill once, fork, and advance the samples together."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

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
    Outputs,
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
        self._unfinished: dict[int, Continuation] = {}
        self._completions: dict[int, Completion] = {}

        shared, each = self._worst_case_pages()
        speaker.scheduler.check_room(shared + each)
        room = (speaker.scheduler.pool.limit - shared) // max(each, 1)
        # Samples that do not fit in the cache, or in a step, wait for earlier ones to end.
        self._lanes = min(task.options.samples, MOST_SEQUENCES, room)
        self.job = Job(self._run, shared + self._lanes * each, self._lanes, self._complete_all)

    @property
    def prefilled(self) -> int:
        return len(self._prompt_sequence.tokens) if self._prompt_sequence else 0

    @property
    def completions(self) -> list[Completion]:
        return [self._completions[sample] for sample in range(self._task.options.samples)]

    def _worst_case_pages(self) -> tuple[int, int]:
        """Pages that the prompt holds while samples remain to be forked, and pages per sample."""
        limit, _ = token_limit(self._speaker, self._task)
        length = len(self.prompt) + max(limit - 1, 0)  # the last token is never fed
        each = pages_for(min(length, self._window.context))
        if self._task.options.samples == 1:
            return 0, each
        if length <= self._window.context:
            each -= len(self.prompt) // PAGE_POSITIONS
        return pages_for(len(self.prompt)), each

    def _run(self, lease: Lease) -> Method:
        samples, vocabulary = self._task.options.samples, self._speaker.vocabulary
        context = self._window.context
        if not token_limit(self._speaker, self._task)[0]:
            return
        if len(self.prompt) < len(self._task.prompt):
            self._note_overflow()
        started = time.perf_counter()
        prompt = self._prompt_sequence = lease.start()
        (first,) = yield [Feed(prompt, self.prompt)]
        self._decode_started = time.perf_counter()
        self._prefill_seconds = self._decode_started - started

        # Each ready sample has logits to choose from. A new one has no sequence of its own yet.
        ready: Iterable[tuple[Continuation, Feed | None, Outputs]] = ()
        while True:
            live: list[Continuation] = []
            feeds: list[Feed] = []
            if self._begun < samples:
                ready = itertools.chain(ready, self._newcomers(live, first))
            for continuation, fed, outputs in ready:
                token = continuation.advance(outputs["logits"][0, :vocabulary])
                if token is None:
                    self._complete(continuation)
                    if fed:
                        lease.release(fed.sequence)
                    continue
                if fed:
                    sequence = fed.sequence
                else:
                    sequence = prompt if self._begun == samples else lease.fork(prompt)
                live.append(continuation)
                if len(sequence.tokens) < context:
                    feeds.append(Feed(sequence, [token]))
                else:
                    self._note_overflow()
                    feeds.append(self._window.restart(lease, sequence, token))
            if not live:
                return
            ready = zip(live, feeds, (yield feeds))  # noqa: B905

    def _newcomers(
        self, live: list[Continuation], first: Outputs
    ) -> Iterator[tuple[Continuation, None, Outputs]]:
        """Further samples, for as long as `live` leaves a lane free."""
        while self._begun < self._task.options.samples and len(live) < self._lanes:
            yield self._begin(), None, first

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
