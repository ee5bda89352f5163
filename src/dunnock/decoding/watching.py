"""A request whose caller never waits on the model, and reads what is new from another thread."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dunnock.decoding.continuation import Continuation
from dunnock.decoding.request import Request
from dunnock.decoding.results import Chunk, Completion, Step, TokenLogprob
from dunnock.decoding.sampling import Sampling
from dunnock.decoding.speaker import Speaker, Task


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of one candidate, with whatever was asked for about its tokens."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None
    steps: list[Step] | None
    completion: Completion | None = None
    """The whole, if this is its last piece."""
    stop_logprob: TokenLogprob | None = None


@dataclass(slots=True)
class _Sample:
    """These lists only grow, and hold a token's entry before its chunk is out."""

    logprobs: list[TokenLogprob] | None
    steps: list[Step] | None
    read: int = 0
    stop_logprob: TokenLogprob | None = None


class _WatchedSampling(Sampling):
    """It also emits each sample's end, as a chunk with no text and no tokens."""

    def __init__(self, speaker: Speaker, task: Task, emit: Callable[[Chunk], None] | None) -> None:
        super().__init__(speaker, task, emit)
        self.samples: list[_Sample] = []

    def _begin(self) -> Continuation:
        continuation = super()._begin()
        self.samples.append(_Sample(continuation.logprobs, continuation.steps))
        return continuation

    def _complete(self, continuation: Continuation) -> None:
        super()._complete(continuation)
        self.samples[continuation.sample].stop_logprob = continuation.stop_logprob
        if self._emit:
            self._emit(Chunk("", [], continuation.sample))

    def piece(self, sample: int, chunks: Iterable[Chunk]) -> Piece:
        state = self.samples[sample]
        text = "".join([chunk.text for chunk in chunks])
        tokens = [token for chunk in chunks for token in chunk.tokens]
        part = slice(state.read, state.read + len(tokens))
        state.read = part.stop
        if text or tokens:
            logprobs, steps = state.logprobs, state.steps
            return Piece(text, tokens, logprobs and logprobs[part], steps and steps[part])
        steps = state.steps and state.steps[state.read :]  # that of a stop token
        completion = self._completions[sample]
        return Piece("", [], state.logprobs and [], steps, completion, state.stop_logprob)


News = deque[tuple[int, Chunk]]


class Watched(Request):
    """Unless it is ranked, it puts each chunk in `news`, with its own `number`."""

    def __init__(self, speaker: Speaker, task: Task, news: News | None, number: int) -> None:
        self._news, self._number = news, number
        super().__init__(speaker, task, streamed=news is not None)
        self.job, self.is_ranked = self._job, self._is_ranked

    def _sampling(self, speaker: Speaker, task: Task, streamed: bool) -> Sampling:
        news, number = self._news, self._number
        if news is None or not streamed:
            return _WatchedSampling(speaker, task, None)
        return _WatchedSampling(speaker, task, lambda chunk: news.append((number, chunk)))

    def piece(self, chunks: list[Chunk]) -> Piece:
        """The next chunks of one sample, joined. Its end comes alone."""
        assert isinstance(self._decoding, _WatchedSampling)
        return self._decoding.piece(chunks[0].sample, chunks)

    def wholes(self) -> list[Piece]:
        """The candidates, once the job is done. This ranks them, which may take long."""
        stops = {}
        if isinstance(decoding := self._decoding, _WatchedSampling) and not self.job.error:
            pairs = zip(decoding.completions, decoding.samples, strict=True)
            stops = {id(completion): sample.stop_logprob for completion, sample in pairs}
        return [
            Piece(each.text, each.tokens, each.logprobs, each.steps, each, stops.get(id(each)))
            for each in self.candidates()
        ]
