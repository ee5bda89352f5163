"""A request in the running batch, as its caller holds it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from dunnock.decoding.beams import BeamSearch
from dunnock.decoding.method import Decoding
from dunnock.decoding.results import Chunk, Completion
from dunnock.decoding.sampling import Sampling
from dunnock.decoding.speaker import Speaker, Task
from dunnock.notices import Progress

_LONG_PROMPT = 512


class Request:
    """It advances whenever any thread waits on the model: iterating and `result` both do."""

    def __init__(self, speaker: Speaker, task: Task, *, streamed: bool) -> None:
        options = task.options
        self._scheduler = speaker.scheduler
        self._task = task
        self._chunks: deque[Chunk] = deque()
        # The best of several is known only at the end.
        ranks = callable(options.rank) or (options.rank is not None and options.samples > 1)
        self._is_ranked = ranks or options.beams > 1
        self._owes_a_chunk = self._is_ranked
        self._ranked: list[Completion] | None = None
        self._decoding: Decoding
        if options.beams > 1:
            self._decoding = BeamSearch(speaker, task)
        else:
            self._decoding = self._sampling(speaker, task, streamed and not self._is_ranked)
        self._job = self._decoding.job

    def _sampling(self, speaker: Speaker, task: Task, streamed: bool) -> Sampling:
        return Sampling(speaker, task, self._chunks.append if streamed else None)

    def __iter__(self) -> Iterator[Chunk]:
        chunks, job = self._chunks, self._job

        def has_news() -> object:
            return chunks or job.done

        self._prefill()
        while True:
            self._scheduler.drive(has_news)
            if not chunks:
                break
            yield chunks.popleft()
        if job.error:
            raise job.error
        if self._owes_a_chunk:
            best, self._owes_a_chunk = self.result(), False
            yield Chunk(best.text, list(best.tokens), 0)

    def result(self) -> Completion:
        """The best candidate. Unless they are ranked, it is the one with the highest score."""
        candidates = self.candidates()
        if self._is_ranked:
            return candidates[0]
        begun = [each for each in candidates if each.tokens or each.finish_reason != "cancelled"]
        return max(begun or candidates, key=lambda each: each.score)

    def candidates(self) -> list[Completion]:
        """Samples in order. Beams, and anything that is ranked, come best first."""
        job, task = self._job, self._task
        self._prefill()
        self._scheduler.drive(lambda: job.done)
        if job.error:
            raise job.error
        if not self._is_ranked or task.options.rank is None:
            return list(self._decoding.completions)
        if self._ranked is None:
            from dunnock.decoding.ranking import ranked

            self._ranked = ranked(task.options, task.text(), list(self._decoding.completions))
        return list(self._ranked)

    def cancel(self) -> None:
        """Ends it within a step. Its result is then the text so far."""
        self._scheduler.cancel(self._job)

    def _prefill(self) -> None:
        decoding, length = self._decoding, len(self._decoding.prompt)
        if length < _LONG_PROMPT:
            return
        with Progress("Reading the prompt", length) as progress:
            self._scheduler.drive(
                _reporting(
                    progress, lambda: length if self._job.done else decoding.prefilled, length
                )
            )


def _reporting(progress: Progress, done: Callable[[], int], total: int) -> Callable[[], bool]:
    def finished() -> bool:
        progress.reach(min(done(), total))
        return done() >= total

    return finished


def submit(request: Request) -> Request:
    request._scheduler.submit(request._job)
    return request


def run_all(speaker: Speaker, tasks: Sequence[Task]) -> list[Request]:
    """Runs the tasks to their end, together. On an error or Ctrl-C, none is left running."""
    requests = [Request(speaker, task, streamed=False) for task in tasks]
    try:
        for request in requests:
            submit(request)
        with Progress("Generating", len(requests)) as progress:
            for done, request in enumerate(requests):
                progress.reach(done)
                request.candidates()
    finally:
        for request in requests:
            request.cancel()
    return requests


def stream(request: Request) -> Iterator[Chunk]:
    """Starts at the first `next`, and is cancelled when it is closed or dropped."""
    try:
        yield from submit(request)
    finally:
        request.cancel()
