"""A job from its input to its output, or from wherever it last stopped."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dunnock.errors import DunnockError, shown
from dunnock.files import file_digest
from dunnock.notices import Progress, logger, notice
from dunnock.tools.batch.asking import ERROR, TEXTS, Answer
from dunnock.tools.batch.identity import Identity
from dunnock.tools.batch.prompts import Prompts
from dunnock.tools.batch.record import JobFolder, Record
from dunnock.tools.batch.sliding import Question
from dunnock.tools.rows import Added, Format, folded, format_of, read_rows, write_rows

_FAULTS_SHOWN = 10  # the output has them all

# Given the questions that are left, how many they are, and the seed of row 0.
Answering = Callable[[Iterator[Question], int, int], Generator[Answer, None, None]]


@dataclass(frozen=True)
class Outcome:
    bad_rows: int
    was_finished: bool  # before this run


class Job:
    """Making one checks both files, which needs no model."""

    def __init__(self, source: str, output: str) -> None:
        self.output = Path(os.path.expanduser(output))
        if self.output.suffix.lower() in ("", ".json") or os.path.isdir(self.output):
            raise DunnockError(
                f"The output must be a file that ends in .jsonl, .csv, .tsv, .parquet or .txt, not "
                f"{shown(output, 200)}."
            )
        self.format = format_of(self.output)
        self.has_no_columns = self.format is Format.TEXT
        self._stamp = _stamp(os.path.expanduser(source))
        self.table = read_rows(source)
        if os.path.exists(self.output) and os.path.samefile(self.output, self.table.path):
            raise DunnockError(f"{self.output} is the input. Name another output.")
        self._folder = JobFolder(self.output)
        with self._writing():
            self._folder.check()
        self.input_digest = f"{self.table.format.name} {file_digest(self.table.path)}"

    def run(
        self,
        prompts: Prompts,
        columns: Sequence[str],
        identity: Identity,
        seed: int | None,
        answering: Answering,
        report: Callable[[str], None],
    ) -> Outcome:
        """`report` is given what is wrong with a row."""
        folder = self._folder
        if self.has_no_columns and len(columns) > len(TEXTS):
            raise DunnockError(
                f"{self.output} has one line for each row, and no room for its {columns[-1]}. "
                "Name a .jsonl, .csv or .parquet output."
            )
        with self._writing():
            if folder.is_tidy and (record := folder.finished(identity, seed)):
                return Outcome(record.bad_rows, was_finished=True)
            with folder.locked():
                if record := folder.finished(identity, seed):
                    folder.tidy()
                    return Outcome(record.bad_rows, was_finished=True)
                record = folder.begin(identity, seed)
                names = self._names(columns)
                bad_rows = self._answer(prompts, record, answering, report)
                record = dataclasses.replace(record, bad_rows=bad_rows)
                folder.finish(record, lambda file: self._write(file, names))
        return Outcome(bad_rows, was_finished=False)

    def _answer(
        self, prompts: Prompts, record: Record, answering: Answering, report: Callable[[str], None]
    ) -> int:
        """Fills the journal, and counts its bad rows."""
        journal, total = self._folder.journal, self.table.count
        done = bad_rows = 0

        def counted(answers: Iterator[Answer]) -> Iterator[Answer]:
            nonlocal done, bad_rows
            for answer in answers:
                done, bad_rows = done + 1, bad_rows + (ERROR in answer)
                if ERROR in answer and (bad_rows <= _FAULTS_SHOWN or self.has_no_columns):
                    report(answer[ERROR])
                yield answer

        def watched(answers: Iterator[Answer]) -> Iterator[Answer]:
            with Progress(f"Answering {total:,} rows", total) as progress:
                for answer in counted(answers):
                    yield answer
                    progress.reach(done)

        for _ in counted(iter(journal)):
            pass
        start = f"resuming after {done:,} of them" if done else "from the first"
        logger.info("Rows: %s, %s; seed %d", f"{total:,}", start, record.seed)
        if done < total:
            answers = answering(self._questions(prompts, done), total - done, record.seed)
            with contextlib.closing(answers):
                journal.extend(watched(answers))
        return bad_rows

    def _questions(self, prompts: Prompts, start: int) -> Iterator[Question]:
        for index, row in itertools.islice(enumerate(self.table), start, None):
            self._check_input()  # so that no answer to another file's row is ever kept
            place = self.table.place(row.number)
            try:
                question = Question(index, place, prompts.cells(row))
            except DunnockError as error:
                question = Question(index, place, [], str(error))
            yield question

    def _names(self, columns: Sequence[str]) -> dict[str, str]:
        """Those in the output, where the input's own columns keep theirs."""
        taken = set() if self.has_no_columns else set(map(folded, self.table.columns))
        names = {}
        for column in columns:
            numbered = (f"{column}_{number}" for number in itertools.count(2))
            names[column] = next(x for x in itertools.chain([column], numbered) if x not in taken)
            if names[column] != column:
                notice(f"The input has a column {column}, so the new one is {names[column]}.")
        return names

    def _write(self, file: BinaryIO, names: dict[str, str]) -> None:
        def read() -> Iterator[Answer]:
            with Progress(f"Writing {self.output.name}", self.table.count) as progress:
                for done, answer in enumerate(self._folder.journal):
                    progress.reach(done)
                    yield {name: answer.get(column) for column, name in names.items()}

        added = Added(tuple(names.values()), read, frozenset(names[each] for each in TEXTS))
        try:
            write_rows(file, self.format, self.table, added)
        finally:
            self._check_input()

    def _check_input(self) -> None:
        if _stamp(self.table.path) != self._stamp:
            raise DunnockError(
                f"{self.table.path} changed while it was being read. Put it back as it was and run "
                "the same command to go on, or name another output."
            )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise DunnockError(
                f"Cannot write {self.output}: {error.strerror or error}. No answer is lost. Put "
                "that right, and run the same command to go on."
            ) from error


def _stamp(path: str | Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
