"""Guessing with a cheaper model. It draws with the sample's own stages and noise."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from dunnock.decoding.drafting.drafter import Draft, Drafter, Drafting
from dunnock.decoding.drafting.pacing import Pacer
from dunnock.decoding.drafting.scout import Scout
from dunnock.engine import Feed, Guest, Lease, Sequence, StepCosts
from dunnock.text.streams import shared_length

SLOTS = 2  # of a recurrent drafter: its state, and the one to go back to
_FIRST_CHANCES = (0.6, 0.65, 0.75, 0.85, 0.95)  # by the scout's grades


class SmallModel(NamedTuple):
    name: str
    guest: Guest
    rows: int  # ids that it accepts
    context: int
    two_way: bool


def small_model(model: SmallModel, costs: StepCosts) -> Drafting:
    pacer = Pacer(_FIRST_CHANCES, costs, model.guest.costs)
    return Drafting(functools.partial(_Guesser, model), pacer)


class _Guesser(Drafter):
    _sequence: Sequence  # once there is a lease

    def __init__(self, model: SmallModel, prompt_length: int, most_in_view: int) -> None:
        self._model = model
        self._prompt_length = prompt_length
        self._context = min(model.context, most_in_view)
        self._lease: Lease | None = None
        self._start = 0  # of its sequence, in the text

    def prepare(self, draft: Draft) -> int | None:
        length, context = len(draft.text), self._context
        start = max(self._start, draft.start)
        if length - start + draft.most - 1 > context:  # the last guess is never fed
            start = max(start, length - max(context // 2, 1))
            draft.most = min(draft.most, context - (length - start) + 1)
        if self._lease is None:
            if (lease := self._model.guest.reserve(context, SLOTS)) is None:
                return None
            self._lease = lease
            self._begin(lease, draft, start)
        elif start != self._start:
            self._lease.release(self._sequence)
            self._begin(self._lease, draft, start)
        elif (mark := self._sequence.mark) is not None:
            # The text's last token is read again if need be, as its logits are gone.
            agreed = shared_length(self._sequence.tokens[mark:], draft.text[start + mark : -1])
            self._lease.rewind(self._sequence, mark + agreed)
        return length - start - len(self._sequence.tokens)

    def _begin(self, lease: Lease, draft: Draft, start: int) -> None:
        self._start = start
        two_way = max(self._prompt_length - start, 0) * self._model.two_way
        self._sequence = lease.start(two_way=two_way)
        unread = self._unread(draft)
        self._sequence.reuse(unread, len(unread) - 1)

    def _unread(self, draft: Draft) -> list[int]:
        """A prompt may hold ids that only pad the other model's vocabulary."""
        rows, first = self._model.rows, self._start + len(self._sequence.tokens)
        return [token if token < rows else 0 for token in draft.text[first:]]

    def propose(self, draft: Draft) -> Iterator[Feed]:
        assert self._lease is not None
        scout = Scout(draft, f"draft model {self._model.name}")
        feed = Feed(self._sequence, self._unread(draft), guest=self._model.guest)
        while True:
            feed.masks = () if scout.allowed is None else (scout.allowed,)
            yield feed
            if (token := scout.guess(feed.outputs["logits"], feed.row)) is None:
                return
            if self._sequence.mark is None:
                self._lease.mark(self._sequence)
            feed.tokens = [token]

    def close(self) -> None:
        if self._lease is not None:
            self._model.guest.release(self._lease)
