"""Guessing with an EAGLE head: one layer that carries the model's last hidden state onwards.

A row of the head is a hidden state, the token that was drawn from it, and a hint: what `lookup`
would guess next. Its first rows hold the model's own states, and later ones the head's forecasts.
It reads no prompt, which reaches it through the states and the hints. So a prompt costs nothing
more, and its pages are reused as usual.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding.drafting.drafter import Draft, Drafter, Drafting
from dunnock.decoding.drafting.matching import Letters, hints, letter
from dunnock.decoding.drafting.pacing import Pacer
from dunnock.decoding.drafting.scout import Scout, log_sum
from dunnock.engine import Feed, Guest, Lease, Sequence, StepCosts

_FIRST_CHANCES = (0.3, 0.4, 0.55, 0.75, 0.92)  # by the scout's grades


class Head(NamedTuple):
    name: str
    guest: Guest
    vocabulary: NDArray[np.intp]  # the token that each of its logits is for
    rows: int  # of the model's logits
    context: int


def eagle(head: Head, costs: StepCosts) -> Drafting:
    # One sample guesses at a time, so they can share the row that their logits are spread over.
    spread = np.full((1, head.rows), -np.inf, np.float32)
    pacer = Pacer(_FIRST_CHANCES, costs, head.guest.costs)
    return Drafting(functools.partial(_Forecaster, head, spread), pacer)


class _Forecaster(Drafter):
    _sequence: Sequence  # once there is a lease

    def __init__(self, head: Head, spread: NDArray[np.float32], *_: int) -> None:
        self._head, self._spread = head, spread
        self._letters = Letters()
        self._lease: Lease | None = None

    def prepare(self, draft: Draft) -> int | None:
        """It never catches up: the states of steps that went without a draft are left out."""
        if "features" not in draft.feed.outputs:  # it shared a step with a noised request
            return None
        if self._lease is None:
            if (lease := self._head.guest.reserve(self._head.context, 0)) is None:
                return None
            self._lease, self._sequence = lease, lease.start(reusable=False)
        elif (mark := self._sequence.mark) is not None:
            self._lease.rewind(self._sequence, mark)
        context = self._head.context
        draft.fresh, draft.most = min(draft.fresh, context // 2), min(draft.most, context // 2)
        if len(self._sequence.tokens) + draft.fresh + draft.most > context:
            self._lease.release(self._sequence)
            self._sequence = self._lease.start(reusable=False)
        return 0

    def propose(self, draft: Draft) -> Iterator[Feed]:
        assert self._lease is not None
        scout, end = Scout(draft, f"draft head {self._head.name}"), draft.feed.row + 1
        letters = self._letters.of(draft.text)
        features = np.asarray(draft.feed.outputs["features"])[end - draft.fresh : end]
        feed = Feed(self._sequence, draft.text[-draft.fresh :], guest=self._head.guest)
        while True:
            hinted = hints(letters, len(features))
            feed.given = given = np.empty((len(features), features.shape[1] + 2), np.float32)
            given[:, :-2], given[:, -2:] = features, hinted
            yield feed
            if (token := self._guess(scout, feed, *hinted[-1])) is None:
                return
            if self._sequence.mark is None:
                self._lease.mark(self._sequence)
            feed.tokens, features = [token], feed.output("features")
            letters += letter(token)

    def _guess(self, scout: Scout, feed: Feed, hint: int, matched: int) -> int | None:
        row = self._spread[0]
        row[self._head.vocabulary] = feed.output("logits")[0]
        copy, rest = feed.output("rivals")[0].tolist()
        if matched:
            row[hint] = log_sum(copy, float(row[hint]))
        try:
            return scout.guess(self._spread, 0, rest)
        finally:
            row[hint] = -np.inf

    def close(self) -> None:
        if self._lease is not None:
            self._head.guest.release(self._lease)
