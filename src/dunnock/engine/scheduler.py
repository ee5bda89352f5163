"""The one token loop.

A decoding method is a generator: it yields a list of feeds, and is resumed when they hold their
outputs. The scheduler gathers the feeds of every running job into one step, cuts long ones into
chunks, and runs the step. It has no thread of its own: whoever waits, drives. Feeds for a guest,
such as a draft model, are gathered likewise, into steps of their own.

A step of a large model leaves the CPU's caches empty, and this code then runs several times slower
than usual. So the path of a single token makes few calls and builds few objects.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dunnock.backends.protocol import PAGE_POSITIONS, Backend, Masks, Noise, Outputs, Site, Span
from dunnock.engine.costs import StepCosts
from dunnock.engine.guests import Guest
from dunnock.engine.interrupts import DeferredInterrupt
from dunnock.engine.jobs import Feed, Job
from dunnock.engine.pages import PagePool, SlotPool
from dunnock.engine.sequences import Lease
from dunnock.engine.shared_loop import SharedLoop
from dunnock.errors import DunnockError, MemoryShortageError

# More would gain no speed, and each needs a row of logits at every step.
MOST_SEQUENCES = 64
# Prompt tokens in a step. This bounds working memory, and how long others and Ctrl-C must wait.
CHUNK_TOKENS = 256

_INTERRUPTED = "This request was interrupted. Send it again."


class Perturbed(NamedTuple):
    """A second program over the same weights and cache, which takes a noise for each span."""

    run: Callable[[Any, list[Span], list[Noise | None], Masks], Outputs]  # given the cache first
    sites: tuple[Site, ...]


class _Running:
    __slots__ = ("feeds", "generator", "job", "lease", "unfinished")

    def __init__(self, job: Job, lease: Lease) -> None:
        self.job = job
        self.lease = lease
        self.generator = job.method(lease)
        self.feeds: list[Feed] = []
        self.unfinished = 0


_Part = tuple[_Running, Feed, list[int]]  # the tokens of a feed that are in this step
_NO_TOKENS: list[int] = []


def _masks_of(spans: list[Span], parts: list[_Part]) -> Masks:
    """One for each wanted row, or none at all if no feed has any."""
    for _, feed, _ in parts:
        if feed.masks:
            break
    else:
        return ()
    return [
        feed.masks[row] if feed.masks else None
        for (_, _, _, wanted, *_), (_, feed, _) in zip(spans, parts, strict=True)
        for row in range(wanted)
    ]


class Scheduler:
    def __init__(
        self, backend: Backend, program: Any, cache: Any, pool: PagePool, slots: SlotPool
    ) -> None:
        self.backend = backend
        self.pool = pool
        self.slots = slots
        self.chunk_tokens = CHUNK_TOKENS
        # A method sets this before it feeds a guest, or to have the model's next step timed.
        self.drafting = False
        self.costs = StepCosts()
        self.clock = time.perf_counter
        self.rescores = False  # whether the program gains from masks
        self.compile_perturbed: Callable[[], Perturbed] | None = None  # if there is a plan
        self._run: Callable[..., Outputs] = backend.run
        self._program, self._cache = program, cache
        self._copy_page = functools.partial(backend.copy_page, cache)
        self._copy_slot = functools.partial(backend.copy_slot, cache)
        # Any thread appends to these two. All else belongs to the thread that is in a step.
        self._waiting: deque[Job] = deque()
        self._cancelled: deque[Job] = deque()
        self._running: dict[Job, _Running] = {}
        self._guest_is_reading = False  # whether the last step left it tokens to read
        self._loop = SharedLoop()

    @functools.cached_property
    def perturbed(self) -> Perturbed:
        """Compiled on first use."""
        if self.compile_perturbed is None:
            raise DunnockError(
                "drugs adds noise inside attention, and the module back end runs a model as it is. "
                "Drop drugs, or use a model that is captured; `dunnock check` says whether one is."
            )
        return self.compile_perturbed()

    def use(self, program: Any) -> None:
        """From the next step on. It gives the same logits over the same cache, and more beside."""
        self._program = program

    @property
    def jobs(self) -> int:
        """How many are running."""
        return len(self._running)

    def check_room(self, pages: int, slots: int) -> None:
        if self.slots.needed_for(slots) > self.slots.limit:
            raise DunnockError(
                f"This request needs {slots} copies of the model's state, of "
                f"{self.slots.slot_bytes / 2**20:.3g} MB each, and the cache has room for "
                f"{self.slots.limit}. Raise cache_mb, or ask for one sample and no draft."
            )
        if pages > self.pool.limit:
            needed, limit = (
                count * self.pool.page_bytes / 2**20 for count in (pages, self.pool.limit)
            )
            raise DunnockError(
                f"This request may need {needed:.3g} MB of cache, and the limit is {limit:.3g} MB "
                f"({self.pool.limit * PAGE_POSITIONS} tokens). Raise cache_mb, or ask for fewer "
                "tokens."
            )

    def submit(self, job: Job) -> None:
        self.check_room(job.pages, job.slots)
        self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        """Never waits, so it is safe in a finaliser. If a step is running, the next one acts."""
        if job.done or job.cancelled:
            return
        with DeferredInterrupt():
            job.cancelled = True
            self._cancelled.append(job)
            self._loop.run_if_idle(self._drop_cancelled)

    def drive(self, until: Callable[[], object]) -> None:
        """Runs steps, or watches another thread run them, until the condition holds."""
        if not until():
            self._loop.repeat(self._step, until)

    def _step(self) -> None:
        if self._cancelled:
            self._drop_cancelled()
        if self._waiting:
            self._admit()
        if drafting := self.drafting:
            guest, served = self._next_served()
            started = self.clock()
        else:
            guest, served = None, self._running.values()
        spans, parts, noised = self._gather(served)
        if not spans:
            return
        try:
            masks = _masks_of(spans, parts) if (guest or self).rescores else ()
            if guest and parts[0][1].given is not None:
                outputs = guest.run(spans, [feed.given for _, feed, _ in parts])
            elif guest:
                outputs = guest.run(spans, masks) if masks else guest.run(spans)
            elif noised:
                # Clean spans keep their bits there, so one read of the weights serves all.
                noises = [part[1].noise for part in parts]
                outputs = self.perturbed.run(self._cache, spans, noises, masks)
            elif masks:
                outputs = self._run(self._program, self._cache, spans, masks)
            else:
                outputs = self._run(self._program, self._cache, spans)
        except Exception as error:
            self._fail(parts, error)
            return
        except BaseException:
            # Nothing is recorded yet, so the step can be run again, unless state has moved on.
            if (guest or self).slots.slot_bytes:
                self._fail(parts, DunnockError(_INTERRUPTED))
            raise
        if drafting and not guest:  # drawing a token costs the same with or without a draft
            self._record(self.costs, spans, started)
        try:
            row = 0
            for running, feed, tokens in parts:
                feed.sequence.extend(tokens)
                if tokens is not feed.tokens:
                    feed.tokens = feed.tokens[len(tokens) :]
                    self._guest_is_reading = guest is not None
                    continue
                feed.tokens, feed.outputs, feed.row = _NO_TOKENS, outputs, row
                row += feed.wanted
                running.unfinished -= 1
                if not running.unfinished:
                    self._resume(running)
        except BaseException:
            self._fail(parts, DunnockError(_INTERRUPTED))
            raise
        if guest:  # but drawing a guess is part of its cost
            self._record(guest.costs, spans, started)

    def _next_served(self) -> tuple[Guest | None, Iterable[_Running]]:
        """Guests go first, so that one step checks every draft. Long reading takes turns."""
        jobs = self._running.values()
        own = [each for each in jobs if each.feeds[0].guest is None]
        is_owed, self._guest_is_reading = self._guest_is_reading, False
        self.drafting = len(own) < len(jobs)
        if not self.drafting or (own and is_owed):
            return None, own
        guest = next(filter(None, (each.feeds[0].guest for each in jobs)))
        return guest, [each for each in jobs if each.feeds[0].guest is guest]

    def _record(self, costs: StepCosts, spans: list[Span], started: float) -> None:
        seconds, rows = self.clock() - started, 0
        for span in spans:
            rows += len(span[0])
        costs.record(len(spans), rows, seconds)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._finish(self._cancelled.popleft())

    def _admit(self) -> None:
        """In order of arrival, while each job's worst case fits, so none is ever pre-empted."""
        while self._waiting:
            job = self._waiting[0]
            if job.done:  # cancelled while it waited
                self._waiting.popleft()
                continue
            pages = sum(each.pages for each in (job, *self._running))
            sequences = sum(each.sequences for each in (job, *self._running))
            slots = self.slots.needed_for(sum(each.slots for each in (job, *self._running)))
            if pages > self.pool.limit or sequences > MOST_SEQUENCES or slots > self.slots.limit:
                return
            lease = Lease(self.pool, self.slots, self._copy_page, self._copy_slot)
            running = self._running[job] = _Running(job, lease)
            self._waiting.popleft()
            self._resume(running)

    def _gather(self, served: Iterable[_Running]) -> tuple[list[Span], list[_Part], bool]:
        spans: list[Span] = []
        parts = []
        noised = False
        budget = self.chunk_tokens
        for running in served:
            for feed in running.feeds:
                tokens, wanted, sequence = feed.tokens, feed.wanted, feed.sequence
                if len(tokens) != 1:  # a single token always goes, so decoding never stalls
                    # A draft is decoding too, so it may overdraw the budget by as much again.
                    is_draft = sequence.mark is not None or feed.given is not None
                    if not tokens or budget <= -self.chunk_tokens * is_draft:
                        continue
                    if not is_draft:
                        tokens, wanted = self._next_chunk(feed, budget)
                    budget -= len(tokens)
                start = len(sequence.tokens)
                if start + len(tokens) > len(sequence.pages) * PAGE_POSITIONS:
                    sequence.make_room(start + len(tokens))
                spans.append(
                    (tokens, start, sequence.pages, wanted, sequence.two_way, sequence.slot)
                )
                parts.append((running, feed, tokens))
                if feed.noise is not None:
                    noised = True
        return spans, parts, noised

    @staticmethod
    def _next_chunk(feed: Feed, budget: int) -> tuple[list[int], int]:
        """Neither the wanted rows nor a two-way prompt are ever split."""
        sequence = feed.sequence
        # Looked up this late, prompts that arrived together find each other's pages.
        if reused := sequence.reuse(feed.tokens, len(feed.tokens) - max(feed.wanted, 1)):
            feed.tokens = feed.tokens[reused:]
        count = max(budget, sequence.two_way - len(sequence.tokens))
        if count > len(feed.tokens) - max(feed.wanted, 1):
            return feed.tokens, feed.wanted
        return feed.tokens[:count], 0

    def _resume(self, running: _Running) -> None:
        try:
            running.feeds = next(running.generator)
            running.unfinished = len(running.feeds)
        except StopIteration:
            self._finish(running.job)
        except Exception as error:  # it ends this job and no other
            self._finish(running.job, error)
        except BaseException:
            self._finish(running.job, DunnockError(_INTERRUPTED))
            raise

    def _fail(self, parts: list[_Part], error: Exception) -> None:
        if isinstance(error, MemoryError):
            error = MemoryShortageError(
                "There is not enough memory for this step. Lower cache_mb, or use bits=8."
            )
        for running, _, _ in parts:
            self._finish(running.job, error)

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        if job.done:
            return
        if running := self._running.pop(job, None):
            running.generator.close()
            running.lease.close()
        job.error = error
        try:
            if job.on_finish and not error:
                job.on_finish()
        except Exception as late_error:
            job.error = late_error
        finally:
            job.done = True
            # These lead back to the job, and the cycle would keep a dropped model in memory.
            del job.method, job.on_finish
