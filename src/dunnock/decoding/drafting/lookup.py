"""Guessing that the text goes on as it did when it last ended in the same way."""

from collections.abc import Iterable

from dunnock.decoding.drafting.drafter import Draft, Drafter, Drafting
from dunnock.decoding.drafting.matching import LONGEST_MATCH, Letters, longest_match
from dunnock.decoding.drafting.pacing import Pacer
from dunnock.engine import Feed, StepCosts

_GRADES = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5, 6)  # by the length of the match
_FIRST_CHANCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.85, 0.92)  # by grade


def lookup(costs: StepCosts) -> Drafting:
    return Drafting(lambda *_: _Lookup(), Pacer(_FIRST_CHANCES, costs, None))


class _Lookup(Drafter):
    def __init__(self) -> None:
        self._letters = Letters()

    def propose(self, draft: Draft) -> Iterable[Feed]:
        text = draft.text
        length, distance = longest_match(self._letters.of(text))
        if length:
            # A match that is nearer than the draft is long is a loop, which goes round again.
            following = text[-distance : draft.most - distance if draft.most < distance else None]
            draft.guesses = (following * -(-draft.most // distance))[: draft.most]
            draft.grades = [_GRADES[min(length + n, LONGEST_MATCH)] for n in range(draft.most)]
        return ()
