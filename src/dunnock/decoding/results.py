"""What requests give back."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "context", "cancelled"]


class Alternative(NamedTuple):
    token: int
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """The model's own log-probability of a token, before any sampler."""

    token: int
    logprob: float
    alternatives: list[Alternative]
    """The likeliest tokens at this step, best first."""


class Stage(NamedTuple):
    name: str
    left: int
    """How many tokens could still be chosen after it."""


class Contender(NamedTuple):
    token: int
    text: str
    logprob: float
    """The model's own."""
    chance: float
    """That of being chosen, after every stage."""
    removed_by: str | None
    """The stage that ruled it out."""


@dataclass(frozen=True, slots=True)
class Step:
    """How one token was chosen."""

    chosen: Contender
    alternatives: list[Contender]
    """The model's likeliest tokens, best first."""
    stages: list[Stage]


@dataclass(frozen=True, slots=True)
class Timing:
    """Wall-clock time, which includes the work of other requests in the same batch."""

    prefill_seconds: float
    decode_seconds: float
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    """New text only."""
    tokens: list[int]
    """New ids, without a stop token."""
    prompt_tokens: list[int]
    finish_reason: FinishReason
    seed: int
    score: float
    """The sum of the model's log-probabilities of the new tokens, a stop token included.

    A beam's is divided by its length norm.
    """
    logprobs: list[TokenLogprob] | None
    """One per token, if the `logprobs` option is set."""
    timing: Timing
    steps: list[Step] | None = None
    """Under `explain`, one per token, and one for a stop token."""


@dataclass(slots=True)
class Chunk:
    """The next whole characters of one sample, and the tokens since its last chunk."""

    text: str
    tokens: list[int]
    sample: int


@dataclass(frozen=True, slots=True)
class Score:
    """A text's tokens, and the log-probability of each given all before it."""

    tokens: list[int]
    logprobs: list[float]

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def mean(self) -> float:
        return self.total / len(self.logprobs)

    @property
    def perplexity(self) -> float:
        return math.exp(-self.mean) if self.mean > -700 else math.inf
