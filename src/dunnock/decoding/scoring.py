"""Reading the model's logits for given tokens."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding.results import Alternative, Score, TokenLogprob
from dunnock.decoding.sampler import unsound_logits
from dunnock.decoding.speaker import Speaker
from dunnock.engine import Feed, Job, Lease, Method
from dunnock.errors import DunnockError
from dunnock.notices import Progress

_CHUNK_BYTES = 32 << 20  # of logits at a time
_MOST_CHUNK_ROWS = 256

_Reader = Callable[[int, NDArray[np.float32], list[float]], None]


def logits_of(speaker: Speaker, ids: list[int], two_way: int) -> NDArray[np.float32]:
    """`[len(ids), tokenizer's size]`. Tokens that the model lacks get -inf."""
    if two_way > 1 and speaker.causal_only:
        raise DunnockError(
            "This model reads strictly from left to right, so the tokens of a prefix cannot see "
            "each other. Leave prefix at 0."
        )
    result = np.empty((len(ids), speaker.tokenizer.size), np.float32)
    result[:, speaker.vocabulary :] = -np.inf

    def read(start: int, logits: NDArray[np.float32], _: list[float]) -> None:
        result[start : start + len(logits), : speaker.vocabulary] = logits

    _read_logits(speaker, ids, 0, two_way, read)
    return result


def score_of(speaker: Speaker, prompt: list[int], tokens: list[int]) -> Score:
    ids = prompt + tokens
    logprobs: list[float] = []

    def read(start: int, logits: NDArray[np.float32], totals: list[float]) -> None:
        for row, total in enumerate(totals):
            logprobs.append(logits.item(row, ids[start + row + 1]) - total)

    _read_logits(speaker, ids[:-1], len(prompt) - 1, len(prompt) * speaker.two_way, read)
    return Score(tokens, logprobs)


def prompt_scoring(speaker: Speaker, ids: list[int], count: int) -> tuple[Job, list[TokenLogprob]]:
    """A job, and the list that it fills: each token but the first, with `count` alternatives."""
    if speaker.two_way:
        raise DunnockError(
            "The tokens of this model's prompt all see each other, so they have no "
            "log-probabilities. Ask only for those of the answer."
        )
    found: list[TokenLogprob] = []
    count = min(count, speaker.vocabulary)

    def read(start: int, logits: NDArray[np.float32], totals: list[float]) -> None:
        for token, row, total in zip(ids[start + 1 :], logits, totals, strict=False):
            best = np.argpartition(row, -count)[-count:].tolist() if count else []
            others = [Alternative(each, row.item(each) - total) for each in best]
            others.sort(key=lambda each: (-each.logprob, each.token))
            logit = row.item(token) if token < len(row) else -np.inf
            found.append(TokenLogprob(token, logit - total, others))

    job = _reading_job(speaker, ids[:-1], 0, 0, read)
    speaker.scheduler.check_room(job.pages, job.slots)
    return job, found


def _read_logits(speaker: Speaker, ids: list[int], first: int, two_way: int, read: _Reader) -> None:
    def read_and_report(start: int, logits: NDArray[np.float32], totals: list[float]) -> None:
        read(start, logits, totals)
        progress.reach(start + len(logits))

    job = _reading_job(speaker, ids, first, two_way, read_and_report)
    with Progress("Scoring", len(ids)) as progress:
        try:
            speaker.scheduler.submit(job)
            speaker.scheduler.drive(lambda: job.done)
        finally:
            speaker.scheduler.cancel(job)
    if job.error:
        raise job.error


def _reading_job(speaker: Speaker, ids: list[int], first: int, two_way: int, read: _Reader) -> Job:
    """Calls `read(position, logits, their log totals)` in chunks, from position `first` on."""
    if len(ids) > speaker.context:
        raise DunnockError(
            f"This needs {len(ids)} positions, and the context is {speaker.context}. "
            "Give the text in shorter pieces."
        )
    rows = min(max(_CHUNK_BYTES // (4 * speaker.rows), 1), _MOST_CHUNK_ROWS)

    def method(lease: Lease) -> Method:
        sequence = lease.start(two_way=two_way)
        start = first
        while start < len(ids):
            stop = min(max(start + rows, two_way), len(ids))
            feed = Feed(sequence, ids[len(sequence.tokens) : stop], stop - start)
            yield [feed]
            logits = feed.output("logits")[:, : speaker.vocabulary]
            totals = [speaker.isa.log_sum_exp(row) for row in logits]
            if not np.isfinite(totals).all():
                raise unsound_logits()
            read(start, logits, totals)
            start = stop

    return Job(method, speaker.scheduler.pool.needed_for(len(ids)))
