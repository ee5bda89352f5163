"""A request in the running batch, as its caller holds it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from dunnock.decoding.results import Chunk, Completion
from dunnock.decoding.sampling import Sampling
from dunnock.decoding.speaker import Speaker, Task
from dunnock.notices import Progress

_LONG_PROMPT = 512


class Request:
    """It advances whenever any thread waits on the model: iterating and `result` both do."""

    def __init__(self, speaker: Speaker, task: Task, *, streamed: bool) -> None:
        self._scheduler = speaker.scheduler
        self._chunks: deque[Chunk] = deque()
        self._sampling = Sampling(speaker, task, self._chunks.append if streamed else None)
        self._job = self._sampling.job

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

    def result(self) -> Completion:
        """The completion; of several samples, the one with the highest score."""
        return max(self.candidates(), key=lambda completion: completion.score)

    def candidates(self) -> list[Completion]:
        """Every sample, in order."""
        job = self._job
        self._prefill()
        self._scheduler.drive(lambda: job.done)
        if job.error:
            raise job.error
        return self._sampling.completions

    def cancel(self) -> None:
        """Ends it within a step. Its result is then the text so far."""
        self._scheduler.cancel(self._job)

    def _prefill(self) -> None:
        sampling, length = self._sampling, len(self._sampling.prompt)
        if length < _LONG_PROMPT:
            return
        with Progress("Reading the prompt", length) as progress:
            self._scheduler.drive(
                _reporting(
                    progress, lambda: length if self._job.done else sampling.prefilled, length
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
