"""Beam search as a decoding method. A beam that has several children forks its cache."""

import heapq
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from dunnock.decoding.continuation import likeliest
from dunnock.decoding.hypotheses import Finished, Hypothesis, Scored
from dunnock.decoding.method import Decoding
from dunnock.decoding.reading import Reading
from dunnock.decoding.results import Completion, FinishReason, TokenLogprob
from dunnock.decoding.sampler import Sampler
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import Feed, Job, Lease, Method
from dunnock.errors import DunnockError
from dunnock.notices import notice

if TYPE_CHECKING:
    from dunnock.decoding.constraints import Constraint


@dataclass(slots=True)
class _Beam:
    hypothesis: Hypothesis
    feed: Feed  # at first its parent's
    sampler: Sampler
    constraint: "Constraint | None"
    reading: Reading | None  # if there are stop strings


class _Extension(NamedTuple):
    total: float
    token: int
    parent: _Beam


def _kept(result: Scored) -> list[TokenLogprob]:
    path = result.hypothesis.path()
    return [each.last for each in path[: len(path) - result.has_stop_token] if each.last]


def _text_of(speaker: Speaker, task: Task, result: Scored) -> str:
    reading = Reading(speaker.tokenizer, task)
    return reading.push([each.token for each in _kept(result)]) + reading.finish()


class BeamSearch(Decoding):
    def __init__(self, speaker: Speaker, task: Task) -> None:
        super().__init__(speaker, task)
        self._width = task.options.beams
        # Enough that a full set of beams is left if each one's stop tokens are all among the best.
        self._considered = self._width * (1 + max(len(task.stop_tokens), 1))
        self._finished = Finished(task.options, self._limit, partial(_text_of, speaker, task))
        self._live = [Hypothesis()]
        self._reason: FinishReason = "cancelled" if self._limit else self._reason_at_limit
        self._dead_end: DunnockError | None = None
        self._completions: list[Completion] = []
        shared, each = self._worst_case_pages(forks=True)
        self.job = Job(self._run, shared + self._width * each, self._width, self._complete)
        speaker.scheduler.check_room(self.job.pages, self._width)

    @property
    def completions(self) -> list[Completion]:
        return self._completions

    def _run(self, lease: Lease) -> Method:
        if not self._limit:
            return
        task = self._task
        sampler = task.pipeline.sampler(seed=task.seed, sample=0, prompt=task.prompt)
        reading = Reading(self._speaker.tokenizer, task) if task.options.stop else None
        beams = [_Beam(self._live[0], self._prompt_feed(lease), sampler, task.constraint, reading)]
        while True:
            yield [beam.feed for beam in beams]
            self._begin_decoding()
            children = self._children(beams)
            if not children and not self._finished.best:
                raise self._dead_end or DunnockError(
                    "No beam can go on: the bans and the constraint leave no token. Ban fewer."
                )
            self._live = [child.hypothesis for child in children]
            if not children or self._finished.outdo(self._live[0]):
                self._reason = "stop"
                return
            if self._live[0].length == self._limit:
                self._reason = self._reason_at_limit
                return
            self._hand_down_caches(lease, beams, children)
            beams = children

    def _extensions(self, beam: _Beam) -> list[_Extension]:
        try:
            allowed = beam.constraint.allowed() if beam.constraint else None
        except DunnockError as error:  # the others may have a way on
            self._dead_end = error
            return []
        feed, total = beam.feed, beam.hypothesis.total
        best = beam.sampler.extensions(feed.outputs["logits"], feed.row, allowed, self._considered)
        return [_Extension(total + logprob, token, beam) for token, logprob in best]

    def _children(self, beams: list[_Beam]) -> list[_Beam]:
        """Walks the extensions, best first, until the beam is full. Those that end are kept."""
        children: list[_Beam] = []
        in_order = heapq.merge(*map(self._extensions, beams), key=lambda each: -each.total)
        made = []
        for total, token, parent in in_order:
            sampler = parent.sampler
            last = TokenLogprob(token, sampler.candidates.logprob(token), [])
            step = sampler.explained(token) if self._task.options.explain else None
            hypothesis = Hypothesis(parent.hypothesis, last, total, step)
            made.append((last, parent))
            if token in self._task.stop_tokens:
                self._finished.add(hypothesis, has_stop_token=True)
            elif child := self._child(parent, hypothesis, token):
                children.append(child)
                if len(children) == self._width:
                    break
            else:
                self._finished.add(hypothesis, has_stop_token=False)
        if count := self._task.options.logprobs:
            for last, parent in made:
                feed = parent.feed
                others = likeliest(parent.sampler.candidates, feed.outputs, feed.row, count)
                last.alternatives.extend(others)
        return children

    @staticmethod
    def _child(parent: _Beam, hypothesis: Hypothesis, token: int) -> _Beam | None:
        """None if the token ends the text."""
        if reading := parent.reading and parent.reading.copy():
            reading.push((token,))
        if constraint := parent.constraint and parent.constraint.copy():
            constraint.advance(token)
        if (reading and reading.stopped) or (constraint and constraint.is_finished):
            return None
        sampler = parent.sampler.copy()
        sampler.observe(token)
        return _Beam(hypothesis, parent.feed, sampler, constraint, reading)

    def _hand_down_caches(self, lease: Lease, parents: list[_Beam], children: list[_Beam]) -> None:
        """The childless go first, so that there are never more sequences than beams."""
        heirs = {child.feed: child for child in children}
        for parent in parents:
            if parent.feed not in heirs:
                lease.release(parent.feed.sequence)
        for child in children:
            sequence = child.feed.sequence
            child.feed = Feed(sequence if heirs[child.feed] is child else lease.fork(sequence), [])
        for child in children:
            assert child.hypothesis.last is not None
            self._append(lease, child.feed, child.hypothesis.last.token)
            self._guide(child.feed, child.constraint)

    def _complete(self) -> None:
        results, reason = self._finished.best, self._reason
        if not results:
            results = [self._finished.scored(each) for each in self._live]
            task = self._task
            could_end = task.stop_tokens or task.options.stop or task.constraint
            if could_end and self._limit and reason != "cancelled":
                notice(
                    f"No beam finished within {self._limit} tokens, so these are the best "
                    "unfinished ones."
                )
        elif reason != "cancelled":
            reason = "stop"
        by_text: dict[str, Completion] = {}
        for completion in (self._completion(each, reason) for each in results):
            by_text.setdefault(completion.text, completion)
        self._completions = list(by_text.values())

    def _completion(self, result: Scored, reason: FinishReason) -> Completion:
        task, path, kept = self._task, result.hypothesis.path(), _kept(result)
        return Completion(
            _text_of(self._speaker, task, result),
            [each.token for each in kept],
            list(task.prompt),
            reason,
            task.seed,
            result.score,
            None if task.options.logprobs is None else kept,
            self._timing(),
            [each.step for each in path if each.step] if task.options.explain else None,
        )
