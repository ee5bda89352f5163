"""One sample, as it grows: its tokens, its text and its score, and when it ends."""

from collections.abc import Callable

from dunnock.decoding.results import (
    Alternative,
    Chunk,
    Completion,
    FinishReason,
    Timing,
    TokenLogprob,
)
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import Feed
from dunnock.text import StopStrings


def token_limit(speaker: Speaker, task: Task) -> tuple[int, FinishReason]:
    """The most new tokens, and the reason to give on reaching that."""
    room = speaker.context - len(task.prompt)
    if task.options.overflow == "stop" and room < task.options.max_tokens:
        return room, "context"
    return task.options.max_tokens, "length"


class Continuation:
    def __init__(
        self, speaker: Speaker, task: Task, sample: int, emit: Callable[[Chunk], None] | None
    ) -> None:
        options = task.options
        self.sample = sample
        self._task = task
        self._sampler = task.pipeline.sampler(seed=task.seed, sample=sample, prompt=task.prompt)
        self._candidates = self._sampler.candidates
        self._limit, self._reason_at_limit = token_limit(speaker, task)
        self._stop_tokens = task.stop_tokens
        self._stream = speaker.tokenizer.stream(task.prompt)
        self._stops = StopStrings(options.stop) if options.stop else None
        self._emit = emit
        # If nobody is watching the text, it is all decoded at the end.
        self._watched = bool(emit or self._stops)
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._reported = 0  # tokens already in a chunk
        self._score = 0.0
        self._logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.finish_reason: FinishReason | None = None if self._limit else self._reason_at_limit

    def advance(self, fed: Feed) -> int | None:
        """From a feed's logits, the next token to feed, or None once `finish_reason` is set."""
        token = self._sampler.choose(fed.outputs["logits"], fed.row)
        logprob = self._candidates.logprob(token)
        self._score += logprob
        if token in self._stop_tokens:
            self.finish_reason = "stop"
            return None
        self._tokens.append(token)
        if self._logprobs is not None:
            self._logprobs.append(TokenLogprob(token, logprob, self._alternatives(fed)))
        if self._watched and self._show(self._stream.push((token,))):
            return None
        if len(self._tokens) == self._limit:
            self.finish_reason = self._reason_at_limit
            return None
        return token

    def _alternatives(self, fed: Feed) -> list[Alternative]:
        if not (count := self._task.options.logprobs):
            return []
        candidates = self._candidates
        candidates.reset(fed.outputs["logits"], fed.row)
        candidates.keep_best(min(count, len(candidates)))
        return [Alternative(each, candidates.logprob(each)) for each in candidates.ids().tolist()]

    def _show(self, text: str) -> bool:
        """Passes on what is safe of this text, and says whether a stop string has ended it."""
        if self._stops:
            text = self._stops.push(text)
        if text:
            self._report(text)
        if self._stops and self._stops.stopped:
            self.finish_reason = "stop"
            return True
        return False

    def _report(self, text: str) -> None:
        self._texts.append(text)
        if self._emit:
            self._emit(Chunk(text, self._tokens[self._reported :], self.sample))
            self._reported = len(self._tokens)

    def complete(self, timing: Timing) -> Completion:
        """Flushes the text. A sample that has not finished by now was cancelled."""
        if not (self._stops and self._stops.stopped):
            rest = "" if self._watched else self._stream.push(self._tokens)
            self._show(rest + self._stream.finish())
        held = self._stops.finish() if self._stops else ""
        if held or self._reported < len(self._tokens):
            self._report(held)
        return Completion(
            "".join(self._texts),
            self._tokens,
            list(self._task.prompt),
            self.finish_reason or "cancelled",
            self._task.seed,
            self._score,
            self._logprobs,
            timing,
        )
