"""The drafts of one request: each sample's drafter, stepping together, at the pacer's length."""

import itertools
from collections.abc import Generator
from typing import NamedTuple

from dunnock.decoding.continuation import Continuation
from dunnock.decoding.drafting.drafter import Draft, Drafter
from dunnock.decoding.drafting.pacing import LONGEST, MOST_REPEATED
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import Feed
from dunnock.text.streams import shared_length

_MOST_WAITS = 3  # for a plain step to be measured, which other requests may prevent


class Round(NamedTuple):
    drafts: list[tuple[Continuation, Feed, list[int]]]  # for the feeds that are worth one
    rest: int  # further steps that are to go without


class _Sample:
    __slots__ = ("draft", "drafter", "fed")

    def __init__(self, draft: Draft, drafter: Drafter) -> None:
        self.draft, self.drafter = draft, drafter
        self.fed = 0  # of the latest guesses


class Speculation:
    def __init__(self, speaker: Speaker, task: Task, limit: int) -> None:
        assert task.drafting is not None
        self._scheduler = speaker.scheduler
        self._new_drafter, self._pacer = task.drafting
        self._prompt, self._stop_tokens = task.prompt, task.stop_tokens
        self._fixed, self._limit = task.options.draft_tokens, limit
        self._context, self._vocabulary = speaker.context, speaker.vocabulary
        self.is_recurrent = bool(speaker.scheduler.slots.slot_bytes)
        self._samples: dict[Continuation, _Sample] = {}
        self._waits = 0

    def drafts(self, lanes: list[tuple[Continuation, Feed]]) -> Generator[list[Feed], None, Round]:
        scheduler, pacer = self._scheduler, self._pacer
        scheduler.drafting, started = True, scheduler.clock()
        # The latest step that was timed may have come before other jobs did.
        sequences = max(scheduler.costs.sequences, len(lanes) + scheduler.jobs - 1)
        waits = self._waits_for_baseline(sequences)
        begun = []
        for continuation, feed in lanes:
            sample = self._samples.get(continuation) or self._new_sample(continuation, feed)
            self._review(sample)
            if not waits and self._begins(sample, sequences):
                begun.append(sample)

        paused = None  # from then on, the time counts as that of the drafter's steps
        proposals = [sample.drafter.propose(sample.draft) for sample in begun]
        for step in itertools.zip_longest(*proposals):
            paused = scheduler.clock() if paused is None else paused
            yield [each for each in step if each]

        drafts = [
            (sample.draft.continuation, sample.draft.feed, tokens)
            for sample in begun
            if (tokens := self._worth_checking(sample))
        ]
        if self._fixed or waits:
            return Round(drafts, 0)
        pacer.spent(((scheduler.clock() if paused is None else paused) - started) / len(lanes))
        # A drafter that ran was expected to pay. One doubtful guess says nothing of the next.
        ran = paused is not None
        return Round(drafts, 0 if drafts or ran else pacer.rest(len(lanes)))

    def end(self, continuation: Continuation) -> None:
        if sample := self._samples.pop(continuation, None):
            self._review(sample)
            sample.drafter.close()

    def _new_sample(self, continuation: Continuation, feed: Feed) -> _Sample:
        length = len(self._prompt)
        drafter = self._new_drafter(length, min(length + self._limit, self._context))
        self._samples[continuation] = _Sample(Draft(continuation, self._prompt, feed), drafter)
        return self._samples[continuation]

    def _waits_for_baseline(self, sequences: int) -> bool:
        is_known = self._fixed or self._scheduler.costs.knows(sequences)
        self._waits = 0 if is_known else self._waits + 1
        return 0 < self._waits <= _MOST_WAITS

    def _review(self, sample: _Sample) -> None:
        """Brings the text up to date. It judges even guesses that were not fed, and for nothing."""
        draft = sample.draft
        new = draft.continuation.tokens[len(draft.text) - len(self._prompt) :]
        draft.text += new
        draft.fresh = len(new) if sample.fed else 1
        if guesses := draft.guesses:
            if draft.terms:
                right, known = shared_length(guesses, new), min(len(guesses), len(new))
                self._pacer.settle(draft.terms, draft.grades, right, known, sample.fed)
            draft.guesses, draft.grades, sample.fed = [], [], 0

    def _begins(self, sample: _Sample, sequences: int) -> bool:
        draft, pacer = sample.draft, self._pacer
        feed, remaining = draft.feed, self._limit - draft.continuation.length
        read, repeated = len(feed.sequence.tokens), len(feed.tokens) - 1
        # It has a draft of forced tokens, or else enough to read as it is.
        if feed.wanted > 1 or repeated > MOST_REPEATED or not read:
            return False
        visible = read + len(feed.tokens)
        draft.start = len(draft.text) - visible
        # The text's last token is never fed.
        draft.most = min(self._fixed or LONGEST, remaining - 1, self._context - visible)
        if draft.most <= 0 or (unread := sample.drafter.prepare(draft)) is None:
            return False
        if self._fixed:
            return True
        draft.terms = pacer.terms(sequences, repeated if self.is_recurrent else None)
        if draft.terms is None:
            return False
        if pacer.is_free:
            return True
        remaining = min(remaining, self._context - visible)
        planned = pacer.plan(draft.terms, draft.most, unread, remaining)
        if sequences > 1:
            draft.most = planned
        return planned > 0

    def _worth_checking(self, sample: _Sample) -> list[int]:
        draft = sample.draft
        count = len(draft.guesses)
        for index, token in enumerate(draft.guesses):
            if token in self._stop_tokens or token >= self._vocabulary:  # no text goes on from it
                count = index
                break
        sample.fed = draft.terms.best(draft.grades, count).length if draft.terms else count
        return draft.guesses[: sample.fed]
