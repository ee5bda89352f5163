"""The model at work on scripts, with a record of its hidden state and its odds at every token."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates
from dunnock.decoding.sampler import unsound_logits
from dunnock.decoding.speaker import Speaker
from dunnock.engine import MOST_SEQUENCES, PAGE_POSITIONS, Feed, Job, Lease, Method
from dunnock.tools.draft_training.scripts import LONGEST_TEXT, Script, Scripts

LIKELIEST = 32  # tokens of each row that are recorded
_STEPS = 4
_LONGEST_READING = 32  # rows of logits that one text has in a step


class Transcript(NamedTuple):
    """Row r is the position that came before `ids[r - rows]`. The last id only fills a place."""

    ids: list[int]
    features: NDArray[np.float32]  # [rows, width]
    likeliest: NDArray[np.int32]  # [rows, LIKELIEST]
    gaps: NDArray[np.float32]  # [rows, LIKELIEST]: how far each logit lies below the best


class Writer:
    """Keeps a full batch of texts going. The speaker's plan has the output `features`."""

    def __init__(self, speaker: Speaker, scripts: Scripts, first: int) -> None:
        self.next_script = first
        self._speaker, self._scripts = speaker, scripts
        self._candidates = Candidates(speaker.isa, speaker.vocabulary, 1.0)
        self._jobs: list[Job] = []
        self._texts: list[_Text] = []
        self._written: list[Transcript] = []

    def write(self) -> list[Transcript]:
        """For a few steps, and gives the texts that they ended."""
        scheduler, jobs = self._speaker.scheduler, self._jobs
        jobs[:] = [job for job in jobs if not job.done]
        while len(jobs) < MOST_SEQUENCES:
            jobs.append(self._new_job(self._scripts[self.next_script]))
            scheduler.submit(jobs[-1])
            self.next_script += 1
        looks = itertools.count()
        scheduler.drive(lambda: next(looks) > _STEPS)
        if error := next((job.error for job in jobs if job.error), None):
            raise error
        written, self._written = self._written, []
        return written

    @property
    def waiting(self) -> int:
        """Rows that `so_far` would give, at least."""
        return sum(max(len(text.odds) - 1, 0) for text in self._texts)

    def so_far(self) -> list[Transcript]:
        """What the texts that are going have added since this was last asked."""
        return [each for text in self._texts for each in text.take()]

    def close(self) -> None:
        for job in self._jobs:
            self._speaker.scheduler.cancel(job)

    def _new_job(self, script: Script) -> Job:
        length = min(len(script.prompt) + LONGEST_TEXT, self._speaker.context)
        if (pool := self._speaker.scheduler.pool).page_bytes:
            length = max(min(length, pool.limit * PAGE_POSITIONS), len(script.prompt))
        return Job(functools.partial(self._write, script, length), pool.needed_for(length))

    def _write(self, script: Script, length: int, lease: Lease) -> Method:
        sequence = lease.start(two_way=len(script.prompt) * self._speaker.two_way)
        self._texts.append(text := _Text(self._candidates, script.seed))
        yield from text.feed(Feed(sequence, script.prompt))
        for given, most, temperature, stop_tokens in script.turns:
            for start in range(0, len(given), _LONGEST_READING):
                if piece := given[start : start + _LONGEST_READING][: length - len(text.ids)]:
                    yield from text.feed(Feed(sequence, piece, len(piece)))
            for _ in range(min(most, length - len(text.ids))):
                if (token := text.drawn(temperature)) in stop_tokens:
                    break
                yield from text.feed(Feed(sequence, [token]))
        self._texts.remove(text)
        self._written += text.take()


class _Text:
    def __init__(self, candidates: Candidates, seed: int) -> None:
        self.ids: list[int] = []
        self._candidates, self._random = candidates, np.random.default_rng(seed)
        self._features: list[NDArray[np.float32]] = []
        self.odds: list[tuple[NDArray[np.int32], NDArray[np.float64]]] = []

    def feed(self, feed: Feed) -> Method:
        tokens = feed.tokens
        yield [feed]
        self.ids += tokens
        self._features += list(feed.output("features").copy())
        for row in range(feed.row, feed.row + feed.wanted):
            if not self._candidates.reset(feed.outputs["logits"], row):
                raise unsound_logits()
            self.odds.append(self._candidates.best(LIKELIEST))

    def drawn(self, temperature: float) -> int:
        """From the latest row's likeliest."""
        tokens, gaps = self.odds[-1]
        return int(tokens[np.argmax(temperature * self._random.gumbel(size=len(gaps)) - gaps)])

    def take(self) -> list[Transcript]:
        """One, or none if there is no pair of rows. The last row stays, to begin the next."""
        if len(self.odds) < 2:
            return []
        likeliest = np.zeros((len(self.odds), LIKELIEST), np.int32)
        gaps = np.full(likeliest.shape, np.inf, np.float32)  # a row may have fewer
        for row, (tokens, its_gaps) in enumerate(self.odds):
            likeliest[row, : len(tokens)], gaps[row, : len(tokens)] = tokens, its_gaps
        taken = Transcript([*self.ids, 0], np.stack(self._features), likeliest, gaps)
        del self._features[:-1], self.odds[:-1]
        return [taken]
