"""Exact match on prompts and their answers."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dunnock.errors import DunnockError, shown
from dunnock.notices import Progress, notice
from dunnock.tools.batch.asking import ANSWER, ERROR, FINISH_REASON, Asking
from dunnock.tools.batch.prompts import Prompts, prompts_of
from dunnock.tools.batch.sliding import Question, answers_to
from dunnock.tools.rows import Row, Table, as_text, find_column, read_rows


@dataclass(frozen=True)
class Pairs:
    table: Table
    prompts: Prompts
    answer_column: str

    def __iter__(self) -> Iterator[tuple[Question, int, list[str]]]:
        """Each with its row's number, and the answers that count as right."""
        for index, row in enumerate(self.table):
            place = self.table.place(row.number)
            try:
                cells, right = self.prompts.cells(row), self._right(row)
            except DunnockError as error:
                yield Question(index, place, [], str(error)), row.number, []
            else:
                yield Question(index, place, cells), row.number, right

    def _right(self, row: Row) -> list[str]:
        right = row.values.get(self.answer_column)
        if row.source and isinstance(right, float | list):  # 2.50 is not the answer 2.5
            right = json.loads(row.source, parse_float=str)[self.answer_column]
        choices = (right or [None]) if isinstance(right, list) else [right]
        # Parquet keeps no spelling, and one gap turns a column of whole numbers into floats.
        wholes = [int(each) for each in choices if isinstance(each, float) and each.is_integer()]
        return [self._text(each) for each in [*choices, *wholes]]

    def _text(self, value: object) -> str:
        column = shown(self.answer_column)
        if isinstance(value, dict | list | bytes):
            raise DunnockError(f"Its {column} must be text or a number, not {shown(value)}.")
        is_gap = isinstance(value, float) and math.isnan(value)  # as pandas writes one
        if is_gap or not (text := _compared(as_text(value))):
            raise DunnockError(f"Its {column} is empty or missing.")
        return text


def _compared(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def open_pairs(path: Path, prompt: str | None, template: str | None, column: str | None) -> Pairs:
    """`prompt` and `template` are patterns over the columns, and `column` has the answers."""
    table = read_rows(path)
    prompts = prompts_of(table, prompt, template)
    answers = find_column(table, column or "answer", "--answer-column names another.")
    if any(pattern and answers in pattern.fields for pattern in (prompts.prompt, prompts.template)):
        raise DunnockError(f"The column {shown(answers)} is both in the prompt and the answer.")
    return Pairs(table, prompts, answers)


@dataclass(frozen=True)
class Miss:
    row: int
    prompt: str
    expected: list[str]
    got: str
    finish_reason: str


@dataclass(frozen=True)
class BadRow:
    row: int
    error: str  # which begins with its place


@dataclass(frozen=True)
class Matches:
    exact_match: float
    matched: int
    rows: int  # that were answered
    bad_rows: int


def exact_match(asking: Asking, pairs: Pairs, report: Callable[[Miss | BadRow], None]) -> Matches:
    """The answers are those that `dunnock batch` gives, with the same options and seed."""
    ahead, behind = itertools.tee(pairs)
    answers = answers_to((question for question, _, _ in ahead), asking, asking.options["seed"])
    matched = rows = ran_on = 0
    with contextlib.closing(answers), Progress("Answering", pairs.table.count) as progress:
        for answer, (question, number, expected) in zip(answers, behind, strict=True):
            progress.reach(question.row)
            if ERROR in answer:
                report(BadRow(number, answer[ERROR]))
                continue
            rows += 1
            if (got := _compared(answer[ANSWER])) in expected:
                matched += 1
            else:
                ran_on += answer[FINISH_REASON] != "stop" and got.startswith(tuple(expected))
                report(Miss(number, " ".join(question.cells), expected, got, answer[FINISH_REASON]))
    if not rows:
        raise DunnockError(
            f"No row of {pairs.table.path} could be answered. Mend those that were reported."
        )
    if ran_on > matched:
        notice(
            "Some answers begin rightly, and run on to their limit. Say where an answer ends with "
            "--stop, as in --stop $'\\n'."
        )
    return Matches(matched / rows, matched, rows, pairs.table.count - rows)
