"""The folder beside an output, which says whose output it is and holds the work so far.

The output appears only when it is whole, and never in place of another file. Each step below
leaves a state from which the next run can go on.
"""

import contextlib
import dataclasses
import json
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dunnock.errors import DunnockError, listed
from dunnock.files import file_digest, read_bytes
from dunnock.notices import notice
from dunnock.tools.batch.identity import Identity
from dunnock.tools.batch.journal import Journal

FORMAT, VERSION = "dunnock-batch", 1
_RECORD, _NEW_RECORD, _ANSWERS, _PARTIAL, _LOCK = _OWN_FILES = (
    "job.json",
    "job.json.partial",
    "answers.jsonl",
    "output.partial",
    "lock",
)


@dataclass(frozen=True)
class Record:
    identity: Identity
    seed: int
    seed_is_drawn: bool
    output: str | None = None  # its digest, once it has been written
    bad_rows: int = 0


class JobFolder:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = output.with_name(f"{output.name}.job")
        self.journal = Journal(self.path / _ANSWERS)

    def check(self) -> None:
        """What can be refused before the model is loaded."""
        if not os.path.isdir(self.output.parent):
            raise DunnockError(f"There is no folder {self.output.parent}. Make it first.")
        # In this order, as another run records its output before that appears.
        is_taken, record = os.path.lexists(self.output), self._read()
        if is_taken and not (record and record.output):
            raise self._not_ours()
        if record or not os.path.lexists(self.path):
            return
        if not self.path.is_dir() or {*os.listdir(self.path)} - {*_OWN_FILES}:
            raise DunnockError(
                f"The job's record belongs in {self.path}, which holds something else. Move that, "
                "or name another output."
            )

    def finished(self, identity: Identity, seed: int | None) -> Record | None:
        """If this job's output is there already. It is an error if another file is."""
        if not os.path.lexists(self.output):
            return None
        if not (record := self._read()) or not record.output:
            raise self._not_ours()
        if differences := _differences(record, identity, seed):
            raise DunnockError(
                f"{self.output} is the output of a different job, which differs in its "
                f"{listed(differences)}. Name another output, or delete that one."
            )
        if file_digest(self.output) != record.output:
            raise DunnockError(
                f"{self.output} has been changed since this job wrote it, so it is left as it is. "
                "Name another output, or delete that one."
            )
        return record

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies."""
        import filelock

        self.path.mkdir(exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise DunnockError(
                f"Another `dunnock batch` is writing {self.output}. Wait for it, or stop it."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, identity: Identity, seed: int | None) -> Record:
        """The record to go on from, or else a new one. There is no output yet."""
        record = self._read()
        has_answers = next(iter(self.journal), None) is not None
        differences = _differences(record, identity, seed) if record else ["record, which is lost"]
        if record and not differences and has_answers:
            if record.identity.arithmetic != identity.arithmetic:
                notice(
                    f"The job began with {record.identity.arithmetic}, and goes on with "
                    f"{identity.arithmetic}. That rounds differently, so a few answers may not be "
                    "those of a single run."
                )
            return record
        if has_answers:
            raise DunnockError(
                f"{self.path} holds the answers so far of a different job, which differs in its "
                f"{listed(differences)}. Finish it, name another output, or delete the folder."
            )
        self.journal.path.unlink(missing_ok=True)
        drawn = random.SystemRandom().getrandbits(32)
        return self._save(Record(identity, drawn if seed is None else seed, seed is None))

    def finish(self, record: Record, write: Callable[[BinaryIO], None]) -> None:
        partial = self.path / _PARTIAL
        partial.unlink(missing_ok=True)  # it may be another name of an output that was moved away
        try:
            with _durably(partial) as file:
                write(file)
            self._save(dataclasses.replace(record, output=file_digest(partial)))
            self._publish(partial)
        finally:
            partial.unlink(missing_ok=True)
        self.tidy()

    @property
    def is_tidy(self) -> bool:
        return not self.journal.path.exists()

    def tidy(self) -> None:
        """Once the output holds every answer."""
        _sync_folder(self.output.parent)
        for name in (_PARTIAL, _ANSWERS):
            (self.path / name).unlink(missing_ok=True)

    def _publish(self, partial: Path) -> None:
        try:
            os.link(partial, self.output)  # unlike a rename, it replaces nothing
        except OSError:
            if os.path.lexists(self.output):
                raise self._not_ours() from None
            partial.rename(self.output)  # some file systems have no links

    def _not_ours(self) -> DunnockError:
        return DunnockError(
            f"{self.output} exists, and is not the output of a job that {self.path} records. Name "
            "another output, or move or delete that file."
        )

    def _save(self, record: Record) -> Record:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(record)}
        with _durably(self.path / _NEW_RECORD) as file:
            file.write(json.dumps(content, indent=1).encode())
        os.replace(self.path / _NEW_RECORD, self.path / _RECORD)
        _sync_folder(self.path)
        return record

    def _read(self) -> Record | None:
        if not os.path.exists(path := self.path / _RECORD):
            return None
        try:
            content = json.loads(read_bytes(path))
            form, version = content.pop("format"), content.pop("version")
            if form == FORMAT and version > VERSION:
                raise DunnockError(
                    f"{path} is of version {version}, and this Dunnock reads version {VERSION}. "
                    "Upgrade it, or name another output."
                )
            record = Record(Identity(**content.pop("identity")), **content)
            if form == FORMAT and _is_sound(record):
                return record
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise DunnockError(
            f"{path} is damaged, or is no job's record. Name another output, or delete the folder."
        )


def _is_sound(record: Record) -> bool:
    identity = record.identity
    has_counts = isinstance(record.seed, int) and isinstance(record.bad_rows, int)
    has_probe = isinstance(identity.probe, list) and {*map(type, identity.probe)} == {float}
    return has_counts and has_probe and isinstance(identity.parts, dict)


def _differences(record: Record, identity: Identity, seed: int | None) -> list[str]:
    has_its_seed = record.seed_is_drawn if seed is None else seed == record.seed
    return identity.differences(record.identity) + ["seed"] * (not has_its_seed)


@contextlib.contextmanager
def _durably(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
