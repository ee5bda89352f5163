"""Exact match on prompts and their answers."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnock.decoding.speaker import Task
from dunnock.errors import DunnockError, shown
from dunnock.model import Model
from dunnock.notices import Progress, notice
from dunnock.options import SEEDS
from dunnock.tools.evaluation.answering import answers, without_chance
from dunnock.tools.rows import Format, Row, Table, as_text, find_column, read_rows
from dunnock.tools.rows.table import _EXTENSIONS


@dataclass(frozen=True)
class Pairs:
    table: Table
    prompt_column: str
    answer_column: str

    def of(self, row: Row) -> tuple[str, list[str]]:
        """The prompt, and each answer that counts as right."""
        if row.fault:
            raise DunnockError(row.fault)
        values = row.values
        if row.source and any(isinstance(each, float | list) for each in values.values()):
            values = json.loads(row.source, parse_float=str)  # 2.50 is not the answer 2.5
        prompt = _text(self.prompt_column, values.get(self.prompt_column))
        right = values.get(self.answer_column)
        choices = (right or [None]) if isinstance(right, list) else [right]
        # Parquet keeps no spelling, and one gap turns a column of whole numbers into floats.
        wholes = [int(each) for each in choices if isinstance(each, float) and each.is_integer()]
        return prompt, [_text(self.answer_column, each).strip() for each in [*choices, *wholes]]


def _text(column: str, value: object) -> str:
    if isinstance(value, dict | list | bytes):
        raise DunnockError(f"Its {shown(column)} must be text or a number, not {shown(value)}.")
    is_gap = isinstance(value, float) and math.isnan(value)  # as pandas writes one
    if is_gap or not (text := as_text(value)).strip():
        raise DunnockError(f"Its {shown(column)} is empty or missing.")
    return text.replace("\r\n", "\n")


def holds_rows(path: Path) -> bool:
    """By its extension."""
    return _EXTENSIONS.get(path.suffix.lower(), Format.TEXT) is not Format.TEXT


def open_pairs(path: Path, prompt_column: str | None, answer_column: str | None) -> Pairs:
    table = read_rows(path)
    prompts = find_column(table, prompt_column or "prompt", "--prompt-column names another.")
    rights = find_column(table, answer_column or "answer", "--answer-column names another.")
    if prompts == rights:
        raise DunnockError(f"The column {shown(prompts)} is both prompt and answer. Name two.")
    return Pairs(table, prompts, rights)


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
    error: str


@dataclass(frozen=True)
class Matches:
    exact_match: float
    matched: int
    rows: int  # that were answered
    bad_rows: int


def options_for_pairs(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """They are tried at once, as a bad option is no fault of any row."""
    options = {"seed": 0} | without_chance(given, model.info.defaults)
    model._speaker.tasks([], options)
    return options


def exact_match(
    model: Model,
    pairs: Pairs,
    options: Mapping[str, Any],
    report: Callable[[Miss | BadRow], None],
    *,
    chat: bool = False,
) -> Matches:
    """`options` come from `options_for_pairs`. Row i, counted from 0, uses `seed + i`."""
    speaker, path = model._speaker, pairs.table.path

    def task_of(item: tuple[int, Row]) -> Task:
        own = {**options, "seed": (options["seed"] + item[0]) % SEEDS}
        prompt, _ = pairs.of(item[1])
        if chat:
            return speaker.chat_task([{"role": "user", "content": prompt}], own)
        return speaker.tasks([prompt], own)[0]

    matched = rows = bad_rows = ran_on = 0
    with Progress("Answering", pairs.table.count) as progress:
        for (index, row), outcome in answers(speaker, enumerate(pairs.table), task_of):
            progress.reach(index)
            if isinstance(outcome, DunnockError):
                bad_rows += 1
                report(BadRow(row.number, str(outcome)))
                continue
            rows += 1
            prompt, expected = pairs.of(row)
            if (got := outcome.text.replace("\r\n", "\n").strip()) in expected:
                matched += 1
            else:
                ran_on += outcome.finish_reason != "stop" and got.startswith(tuple(expected))
                report(Miss(row.number, prompt, expected, got, outcome.finish_reason))
    if not rows:
        raise DunnockError(f"No row of {path} could be answered. Mend those that were reported.")
    if ran_on > matched:
        notice(
            "Some answers begin rightly, and run on to their limit. Say where an answer ends with "
            "--stop, as in --stop $'\\n'."
        )
    return Matches(matched / rows, matched, rows, bad_rows)
