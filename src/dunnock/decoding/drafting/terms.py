"""What a draft of each length is worth.

Costs are counted in plain steps, each of which would give every sequence of the batch a token. The
best draft gives the most tokens for its cost. If none beats a plain step, there is none.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_MARGIN = 0.02  # of a step; a smaller gain is lost in the errors of measurement


class Chance:
    """How often the latest guesses were right."""

    __slots__ = ("value", "weight")

    def __init__(self, value: float, weight: int) -> None:
        self.value, self.weight = value, weight

    def learn(self, right: bool, memory: int) -> None:
        self.weight = min(self.weight + 1, memory)
        self.value += (right - self.value) / self.weight


class Prices(NamedTuple):
    sequences: int
    reckoning: float  # the work in Python before a draft
    checks: list[float]  # the model's step, by the further rows of each sequence
    guess: float  # the drafter's step, if every sequence takes part
    reading: float  # each token that the drafter has missed
    guess_among: Callable[[int], float]  # its step, to each of so many that take part


class Choice(NamedTuple):
    length: int
    rate: float  # tokens for each plain step's worth of time


class Terms(NamedTuple):
    """What one sample's next draft is reckoned by."""

    graded: list[Chance]
    ungraded: Chance
    prices: Prices
    repeated: int | None  # rows that the step has anyway; None unless the model is recurrent

    def best(self, grades: Sequence[int], most: int) -> Choice:
        """Given the guesses so far, which are paid for. More can be made, up to `most` in all."""
        graded, ungraded, prices, repeated = self
        checks, guess, made, first = prices.checks, prices.guess, len(grades), repeated or 0
        fixed = 1 - checks[first] + prices.reckoning + _MARGIN
        length, rate = 0, 1 / (1 + guess * made)
        tokens = all_right = 1.0
        for count in range(1, most + 1):
            all_right *= (graded[grades[count - 1]] if count <= made else ungraded).value
            tokens += all_right
            cost = fixed + checks[first + count] + guess * (count if count > made else made)
            if repeated is not None:  # after a wrong guess, it reads the right ones again
                cost += (1 - all_right) * (checks[first + min(round(tokens), count)] - 1)
            if tokens > rate * cost:
                length, rate = count, tokens / cost
            elif all_right < _MARGIN:
                break
        return Choice(length, rate)
