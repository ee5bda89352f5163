"""Guessing that the text goes on as it did when it last ended in the same way."""

import sys
from collections.abc import Iterable

from dunnock.decoding.drafting.drafter import Draft, Drafter, Drafting
from dunnock.decoding.drafting.pacing import Pacer
from dunnock.engine import Feed, StepCosts

_WINDOW = 1 << 14  # tokens that are searched, at least
_GRADES = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5, 6)  # by the length of the match
_FIRST_CHANCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.85, 0.92)  # by grade
_LONGEST_MATCH = len(_GRADES) - 1


def lookup(costs: StepCosts) -> Drafting:
    return Drafting(lambda *_: _Lookup(), Pacer(_FIRST_CHANCES, costs, None))


class _Lookup(Drafter):
    def __init__(self) -> None:
        self._letters = ""  # one for each token, as searching a string needs no index
        self._read = 0

    def propose(self, draft: Draft) -> Iterable[Feed]:
        text = draft.text
        for token in text[max(self._read, len(text) - _WINDOW) :]:
            self._letters += chr(token % sys.maxunicode)
        if len(self._letters) > 2 * _WINDOW:
            self._letters = self._letters[-_WINDOW:]
        self._read = len(text)

        length, distance = longest_match(self._letters)
        if length:
            # A match that is nearer than the draft is long is a loop, which goes round again.
            following = text[-distance : draft.most - distance if draft.most < distance else None]
            draft.guesses = (following * -(-draft.most // distance))[: draft.most]
            draft.grades = [_GRADES[min(length + n, _LONGEST_MATCH)] for n in range(draft.most)]
        return ()


def longest_match(letters: str) -> tuple[int, int]:
    """The length of the longest ending that occurred before, and how far back it last did."""
    length, end = 0, len(letters)
    while length < _LONGEST_MATCH:
        if (found := letters.rfind(letters[-length - 1 :], 0, end - 1)) < 0:
            break
        length, end = length + 1, found + length + 1
        while length < min(end, _LONGEST_MATCH) and letters[end - length - 1] == letters[~length]:
            length += 1
    return length, len(letters) - end
