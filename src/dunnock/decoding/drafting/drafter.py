"""What a drafter is, and the draft that it fills."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dunnock.decoding.continuation import Continuation
from dunnock.decoding.drafting.pacing import Pacer
from dunnock.decoding.drafting.terms import Terms
from dunnock.engine import Feed


class Draft:
    """One sample's text, and the latest guesses at what follows it.

    Each guess has a grade, for how sure its drafter was. The pacer learns what each is worth.
    """

    def __init__(self, continuation: Continuation, prompt: list[int], feed: Feed) -> None:
        self.continuation = continuation
        self.feed = feed  # the model's own; its `row` is the one that gave the text's last token
        self.fresh = 1  # how many of the text's last tokens surely came from that step
        self.text = prompt.copy()  # up to the token that the model has yet to read
        self.start = 0  # of the part that the model sees
        self.most = 0  # guesses that can be used
        self.guesses: list[int] = []
        self.grades: list[int] = []
        self.terms: Terms | None = None  # unless the length is fixed

    def add(self, token: int, grade: int) -> bool:
        """Whether another guess is worth a step."""
        self.guesses.append(token)
        self.grades.append(grade)
        made = len(self.guesses)
        # In a batch the steps are shared: stopping early saves little, and going on alone is dear.
        if made >= self.most or self.terms is None or self.terms.prices.sequences > 1:
            return made < self.most
        return self.terms.best(self.grades, self.most).length > made


class Drafter(ABC):
    """Each sample has its own."""

    def prepare(self, draft: Draft) -> int | None:
        """How many tokens it must read before it can guess, or None if it cannot for now."""
        return 0

    @abstractmethod
    def propose(self, draft: Draft) -> Iterable[Feed]:
        """Makes the guesses. Each feed that it yields holds its outputs when it goes on."""

    def close(self) -> None:  # noqa: B027
        """Gives back whatever it holds."""


class Drafting(NamedTuple):
    """One way of drafting for one model. It lasts from request to request."""

    drafter: Callable[[int, int], Drafter]  # given the prompt's length, and the most in view
    pacer: Pacer
