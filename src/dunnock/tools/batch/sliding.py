"""Answers in the rows' order, from a running batch that is kept full."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from dunnock.decoding.request import Request, submit
from dunnock.engine import MOST_SEQUENCES
from dunnock.errors import DunnockError, MemoryShortageError
from dunnock.options import SEEDS
from dunnock.tools.batch.asking import ERROR, Answer, Asking

# A place that one step frees is taken in the next, by a request that is already waiting.
_IN_FLIGHT = 2 * MOST_SEQUENCES
_MOST_AHEAD = 4096  # rows past the oldest unanswered one, whose answers wait in memory


class Question(NamedTuple):
    row: int  # from 0, counting bad rows
    place: str  # as a message names it
    cells: list[str]
    fault: str | None = None


def answers_to(
    questions: Iterable[Question], asking: Asking, seed: int
) -> Generator[Answer, None, None]:
    """Row i is drawn with `seed + i`. Closing the generator cancels what is running."""
    coming = enumerate(questions)
    running: dict[Request, tuple[int, Question]] = {}
    ready: dict[int, Answer] = {}
    due, has_more = 0, True
    try:
        while has_more or running:
            while has_more and len(running) < _IN_FLIGHT and len(ready) < _MOST_AHEAD:
                if (item := next(coming, None)) is None:
                    has_more = False
                    break
                turn, question = item
                try:
                    if question.fault:
                        raise DunnockError(question.fault)
                    request = asking.request(question.cells, (seed + question.row) % SEEDS)
                    running[submit(request)] = turn, question
                except DunnockError as error:
                    ready[turn] = _failure(question, error, asking)
            for request in _next_done(running, asking):
                turn, question = running.pop(request)
                try:
                    ready[turn] = asking.answer(request)
                except DunnockError as error:
                    ready[turn] = _failure(question, error, asking)
            while due in ready:
                yield ready.pop(due)
                due += 1
    finally:
        for request in running:
            request.cancel()


def _next_done(running: Iterable[Request], asking: Asking) -> list[Request]:
    if jobs := [request._job for request in running]:
        asking.model._speaker.scheduler.drive(lambda: any(job.done for job in jobs))
    return [request for request in running if request._job.done]


def _failure(question: Question, error: DunnockError, asking: Asking) -> Answer:
    if isinstance(error, MemoryShortageError):
        raise error  # no fault of this row, which another run may well answer
    # The output must not depend on where a machine keeps its tokenizer.
    cause = str(error).replace(f" ({asking.model.tokenizer.source})", "")
    return {ERROR: f"{question.place}: {cause}"}
