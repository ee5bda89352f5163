"""Sampling as a decoding method: prefill once, fork, and advance the samples together."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dunnock.decoding.continuation import Continuation
from dunnock.decoding.method import Decoding
from dunnock.decoding.results import Chunk, Completion
from dunnock.decoding.speaker import Speaker, Task
from dunnock.engine import MOST_SEQUENCES, Feed, Job, Lease, Method

if TYPE_CHECKING:
    from dunnock.decoding.drafting.speculation import Speculation

# Of forced tokens. More rows than this cost about as much each as a step of their own.
_LONGEST_DRAFT = 7


class Sampling(Decoding):
    def __init__(self, speaker: Speaker, task: Task, emit: Callable[[Chunk], None] | None) -> None:
        super().__init__(speaker, task)
        self._emit = emit
        self._begun = 0
        self._lanes: list[tuple[Continuation, Feed]] = []
        self._unfinished: dict[int, Continuation] = {}
        self._completions: dict[int, Completion] = {}

        scheduler, samples = speaker.scheduler, task.options.samples
        self._speculation: Speculation | None = None
        if task.drafting:
            from dunnock.decoding.drafting import speculation

            self._speculation = speculation.Speculation(speaker, task, self._limit)
        # After a wrong draft a recurrent model reads again, which only a pacer can weigh.
        self._forces = bool(task.constraint) and not task.doses and not scheduler.slots.slot_bytes
        shared, each = self._worst_case_pages(forks=samples > 1)
        if task.doses:  # a sample may come to have a cache that is all its own
            _, each = self._worst_case_pages(forks=False)
        slots = 2 if task.drafting else 1  # for each sample
        scheduler.check_room(shared + each, slots + (samples > 1))
        # Samples that do not fit in the cache, or in a step, wait for earlier ones to end.
        lanes = min(samples, MOST_SEQUENCES)
        if each:
            lanes = min(lanes, (scheduler.pool.limit - shared) // each)
        if scheduler.slots.needed_for(slots * samples) > scheduler.slots.limit:
            lanes = min(lanes, (scheduler.slots.limit - 1) // slots)  # the prompt keeps one
        self._most_lanes = lanes
        run = self._run_with_drafts if task.drafting else self._run
        parked = (slots - 1) * lanes + (lanes < samples)
        self.job = Job(run, shared + lanes * each, lanes, self._complete_all, parked)

    @property
    def completions(self) -> list[Completion]:
        return [self._completions[sample] for sample in range(self._task.options.samples)]

    def _run_with_drafts(self, lease: Lease) -> Method:
        assert self._speculation is not None
        self._speaker.scheduler.drafting = True  # the prompt's step shows what many rows cost
        try:
            yield from self._run(lease)
        finally:  # a guest's pages are no part of this lease
            for continuation in self._unfinished.values():
                self._speculation.end(continuation)

    def _run(self, lease: Lease) -> Method:
        if not self._limit:
            return
        prompt = None
        if not (self._task.doses and self._task.options.drugs_prompt):
            yield [prompt := self._prompt_feed(lease)]
            self._begin_decoding()

        speculation, rest = self._speculation, 0
        rereads = speculation and speculation.is_recurrent
        is_plain = not (self._task.constraint or self._task.doses or rereads)
        # Up to this length, all that a sample needs next is its last token.
        plain_length = self._window.context if is_plain else 0
        while lanes := self._fill_lanes(lease, prompt):
            feeds = [feed for _, feed in lanes]
            all_going = True
            while all_going:
                if speculation and (rest := rest - 1) < 0:
                    drafts, rest = yield from speculation.drafts(lanes)
                    for continuation, feed, draft in drafts:
                        _add_draft(lease, feed, draft)
                        self._guide(feed, continuation.constraint)
                yield feeds
                if prompt is None:
                    self._begin_decoding()
                for continuation, feed in lanes:
                    if feed.wanted == 1:
                        token = continuation.advance(feed.outputs, feed.row)
                    else:
                        token = _after_draft(lease, continuation, feed)
                    if token is None:
                        self._complete(continuation)
                        lease.release(feed.sequence)
                        all_going = False
                    elif len(feed.sequence.tokens) < plain_length:
                        feed.tokens = [token]
                    else:
                        self._follow(lease, continuation, feed, token)

    def _fill_lanes(self, lease: Lease, prompt: Feed | None) -> list[tuple[Continuation, Feed]]:
        """The samples that are still going, and as many new ones as there is room for."""
        lanes = self._lanes = [lane for lane in self._lanes if not lane[0].finish_reason]
        samples = self._task.options.samples
        while self._begun < samples and len(lanes) < self._most_lanes:
            continuation = self._begin()
            if prompt is None:
                self._dose(continuation, feed := self._prompt_feed(lease))
            elif (token := continuation.advance(prompt.outputs, prompt.row)) is None:
                self._complete(continuation)
                continue
            else:
                last = self._begun == samples
                feed = Feed(prompt.sequence if last else lease.fork(prompt.sequence), [])
                feed.outputs, feed.row = prompt.outputs, prompt.row
                self._follow(lease, continuation, feed, token)
            lanes.append((continuation, feed))
        if prompt and self._begun == samples:
            prompt.outputs = {}  # they are a whole step's, and every job would hold another's
        return lanes

    def _follow(self, lease: Lease, continuation: Continuation, feed: Feed, token: int) -> None:
        """Sets the feed up for the step after this token."""
        shower, length = self._task.options.drugs_shower, len(feed.sequence.tokens)
        room = self._window.context - length - 1
        if self._task.doses and shower and continuation.length % shower == 0 and room >= 0:
            # Prefix reuse finds what the last shower left, so only the newer tokens are run.
            self._replace(lease, feed, token, reusable=True)
            feed.noise = None
        else:
            self._append(lease, feed, token)
            if self._task.doses:
                self._dose(continuation, feed)
            elif self._forces and (draft := continuation.forced(min(room, _LONGEST_DRAFT))):
                _add_draft(lease, feed, draft)
        self._guide(feed, continuation.constraint)

    def _dose(self, continuation: Continuation, feed: Feed) -> None:
        assert self._task.doses is not None
        feed.sequence.keep_private()
        # Positions that begin again need new noise.
        if feed.noise is None or not feed.sequence.tokens:
            sample, epoch = continuation.sample, continuation.length
            feed.noise = self._task.doses.noise(self._task.seed, sample, epoch=epoch)

    def _begin(self) -> Continuation:
        continuation = Continuation(self._speaker, self._task, self._begun, self._emit)
        self._unfinished[self._begun] = continuation
        self._begun += 1
        return continuation

    def _complete(self, continuation: Continuation) -> None:
        del self._unfinished[continuation.sample]
        if self._speculation:
            self._speculation.end(continuation)
        timing = self._timing(continuation.drafted, continuation.accepted)
        self._completions[continuation.sample] = continuation.complete(timing)

    def _complete_all(self) -> None:
        for continuation in list(self._unfinished.values()):
            self._complete(continuation)
        while self._begun < self._task.options.samples:
            self._complete(self._begin())


def _add_draft(lease: Lease, feed: Feed, draft: list[int]) -> None:
    lease.mark(feed.sequence)
    feed.tokens, feed.wanted = feed.tokens + draft, 1 + len(draft)


def _after_draft(lease: Lease, continuation: Continuation, feed: Feed) -> int | None:
    """Draws row by row for as long as the draft agrees, so the draft cannot change the text."""
    sequence = feed.sequence
    start = len(sequence.tokens) - feed.wanted + 1
    draft, accepted = sequence.tokens[start:], 0
    token = continuation.advance(feed.outputs, feed.row)
    while accepted < len(draft) and token == draft[accepted]:
        accepted += 1
        token = continuation.advance(feed.outputs, feed.row + accepted)
    feed.tokens = lease.rewind(sequence, start + accepted)
    continuation.drafted += len(draft)
    continuation.accepted += accepted
    feed.wanted, feed.row = 1, feed.row + accepted
    return token
