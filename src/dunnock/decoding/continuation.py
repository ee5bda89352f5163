"""One sample, as it grows: its tokens, its text and its score, and when it ends."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dunnock._native import Candidates
from dunnock.decoding.reading import Reading
from dunnock.decoding.results import (
    Alternative,
    Chunk,
    Completion,
    FinishReason,
    Step,
    Timing,
    TokenLogprob,
)
from dunnock.decoding.sampler import Sampler
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import Outputs

if TYPE_CHECKING:
    from dunnock.decoding.constraints import Constraint


def token_limit(speaker: Speaker, task: Task) -> tuple[int, FinishReason]:
    """The most new tokens, and the reason to give on reaching that."""
    if task.constraint and task.constraint.is_finished:
        return 0, "stop"
    room = speaker.context - len(task.prompt)
    if task.options.overflow == "stop" and room < task.options.max_tokens:
        return room, "context"
    return task.options.max_tokens, "length"


def likeliest(candidates: Candidates, outputs: Outputs, row: int, count: int) -> list[Alternative]:
    """By the model's own logits. Whatever `candidates` held is lost."""
    if not count:
        return []
    candidates.reset(outputs["logits"], row)
    candidates.keep_best(min(count, len(candidates)))
    return [Alternative(each, candidates.logprob(each)) for each in candidates.ids().tolist()]


class Continuation:
    def __init__(
        self, speaker: Speaker, task: Task, sample: int, emit: Callable[[Chunk], None] | None
    ) -> None:
        options = task.options
        self.sample = sample
        self.drafted = self.accepted = 0
        self._task = task
        asked = task.prompt[: -task.begun] if task.begun else task.prompt
        self._sampler = task.pipeline.sampler(seed=task.seed, sample=sample, prompt=asked)
        for token in task.prompt[len(asked) :]:
            self._sampler.observe(token)
        self.constraint = task.constraint and task.constraint.copy()
        self._limit, self._reason_at_limit = token_limit(speaker, task)
        self.stop_tokens = task.stop_tokens
        self._reading = Reading(speaker.tokenizer, task)
        self._emit = emit
        # If nobody is watching the text, it is all decoded at the end.
        self._watched = bool(emit or options.stop)
        self.tokens: list[int] = []
        self._texts: list[str] = []
        self._reported = 0  # tokens already in a chunk
        self._score = 0.0
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.steps: list[Step] | None = [] if options.explain else None
        self.stop_logprob: TokenLogprob | None = None  # if a stop token ended it
        self.finish_reason: FinishReason | None = None if self._limit else self._reason_at_limit

    @property
    def length(self) -> int:
        return len(self.tokens)

    def advance(self, outputs: Outputs, row: int) -> int | None:
        """From a row of logits, the next token to feed, or None once `finish_reason` is set."""
        sampler, constraint = self._sampler, self.constraint
        token = sampler.choose(outputs["logits"], row, constraint.allowed() if constraint else None)
        logprob = sampler.candidates.logprob(token)
        self._score += logprob
        if self.steps is not None:
            self.steps.append(sampler.explained(token))
        if token in self.stop_tokens:
            others = likeliest(sampler.candidates, outputs, row, self._task.options.logprobs or 0)
            self.stop_logprob = TokenLogprob(token, logprob, others)
            self.finish_reason = "stop"
            return None
        self.tokens.append(token)
        if self.logprobs is not None:
            others = likeliest(sampler.candidates, outputs, row, self._task.options.logprobs or 0)
            self.logprobs.append(TokenLogprob(token, logprob, others))
        if self._watched and (text := self._reading.push((token,))):
            self._report(text)
        if constraint:
            constraint.advance(token)
        if self._reading.stopped or (constraint and constraint.is_finished):
            self.finish_reason = "stop"
            return None
        if len(self.tokens) == self._limit:
            self.finish_reason = self._reason_at_limit
            return None
        return token

    def scout(self) -> "tuple[Sampler, Constraint | None]":
        """With these, logits like the model's give the tokens that the model's will."""
        return self._sampler.scout(), self.constraint and self.constraint.copy()

    def forced(self, most: int) -> list[int]:
        """A draft of what the constraint forces. The text's last token is never fed."""
        most = min(most, self._limit - len(self.tokens) - 1)
        return self.constraint.forced()[:most] if self.constraint and most > 0 else []

    def _report(self, text: str) -> None:
        self._texts.append(text)
        if self._emit:
            self._emit(Chunk(text, self.tokens[self._reported :], self.sample))
            self._reported = len(self.tokens)

    def complete(self, timing: Timing) -> Completion:
        """Flushes the text. A sample that has not finished by now was cancelled."""
        rest = ("" if self._watched else self._reading.push(self.tokens)) + self._reading.finish()
        if rest or self._reported < len(self.tokens):
            self._report(rest)
        return Completion(
            "".join(self._texts),
            self.tokens,
            list(self._task.prompt),
            "stop" if self._reading.stopped else self.finish_reason or "cancelled",
            self._task.seed,
            self._score,
            self.logprobs,
            timing,
            self.steps,
        )
