"""Guesses from a drafter's logits, drawn with the sample's own stages, constraint and noise."""

import bisect
import math

from dunnock._native import Output
from dunnock.decoding.drafting.drafter import Draft
from dunnock.decoding.sampler import Logits, UnsoundError
from dunnock.engine import Allowed
from dunnock.errors import DunnockError

# A guess is graded by the probability that the drafter gave it.
_EDGES = [math.log(each) for each in (0.1, 0.3, 0.6, 0.9)]


class Scout:
    """It goes ahead of one sample, for one draft."""

    def __init__(self, draft: Draft, drafter: str) -> None:
        self._draft, self._drafter = draft, drafter
        self._sampler, self._constraint = draft.continuation.scout()
        self.allowed: Allowed | None = None  # as the next guess
        self._look()

    def guess(self, logits: Output | Logits, row: int, rest: float | None = None) -> int | None:
        """Adds one to the draft. Gives it back only if it is worth going on from.

        `rest` is one logit for all the tokens that the drafter cannot name.
        """
        sampler, constraint, draft = self._sampler, self._constraint, self._draft
        try:
            token = sampler.choose(logits, row, self.allowed)
        except UnsoundError:
            raise DunnockError(
                f"The {self._drafter} gave NaN or infinite logits, so its weights are damaged. "
                "Use another, or drop draft."
            ) from None
        except DunnockError:
            return None  # a dead end, which is an error only if the text itself gets there
        logprob = sampler.candidates.logprob(token)
        if rest is not None and not isinstance(logits, Output):
            logprob -= log_sum(0, rest - float(logits[row, token]) + logprob)
        if not draft.add(token, bisect.bisect(_EDGES, logprob)):
            return None
        if token in draft.continuation.stop_tokens:
            return None
        return token if constraint is None or self._look(after=token) else None

    def _look(self, after: int | None = None) -> bool:
        """Whether the constraint leaves a way on."""
        if constraint := self._constraint:
            try:
                if after is not None:
                    constraint.advance(after)
                if constraint.is_finished:
                    return False
                self.allowed = constraint.allowed()
            except DunnockError:
                return False
        return True


def log_sum(a: float, b: float) -> float:
    """Of two exponentials. NumPy's takes several times as long."""
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))
