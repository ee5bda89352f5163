"""The folder where a run keeps its work, so that the same command can carry on after a kill."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from dunnock.errors import DunnockError
from dunnock.store.container import PARTIAL_SUFFIX, replacing
from dunnock.tools.draft_training.corpus import Corpus

_VERSION = 1  # of the ledger, the corpus's rows and the network's shapes
_CORPUS, _STATE, _LOCK = "corpus", "state.safetensors", "lock"


@dataclass
class Ledger:
    """What a run is for, and how far it has got."""

    model: str
    fingerprint: str
    text: str  # a hash of the user's
    rows: int = 0
    next_script: int = 0
    writing_seconds: float = 0.0
    steps: int = 0
    training_seconds: float = 0.0
    version: int = _VERSION


class Workshop:
    def __init__(self, folder: Path, fresh: Ledger, width: int) -> None:
        self.folder, self.ledger = folder, fresh
        self.tensors: dict[str, Tensor] = {}  # as they were last saved, when it was opened
        if (folder / _STATE).exists():
            self._reopen(fresh)
        self.corpus = Corpus(folder / _CORPUS, width, self.ledger.rows)
        if self.corpus.length < self.ledger.rows:
            self.corpus.close()
            raise self._unusable("its text is cut short")

    def save(self, tensors: Mapping[str, Tensor]) -> None:
        """The text reaches the disk first, so the ledger never counts more than there is."""
        self.corpus.flush()
        self.ledger.rows = self.corpus.length
        on_cpu = {name: each.cpu().contiguous() for name, each in tensors.items()}
        ledger = {"ledger": json.dumps(dataclasses.asdict(self.ledger))}
        with replacing(self.folder / _STATE) as file:
            file.write(safetensors.torch.save(on_cpu, ledger))

    def _reopen(self, fresh: Ledger) -> None:
        try:
            with safetensors.safe_open(self.folder / _STATE, "pt") as file:
                self.ledger = Ledger(**json.loads(file.metadata()["ledger"]))
                self.tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
            raise self._unusable("it is damaged") from error
        if self.ledger.version != _VERSION:
            raise self._unusable("another release of Dunnock began it")
        if self.ledger.fingerprint != fresh.fingerprint:
            raise self._unusable(f"it is for the weights of {self.ledger.model}, which differ")
        if self.ledger.text != fresh.text:
            raise self._unusable("it was begun with another --text")

    def _unusable(self, cause: str) -> DunnockError:
        return DunnockError(
            f"{self.folder} holds an unfinished run that cannot go on, as {cause}. Delete that "
            "folder to start afresh, or name another file with -o."
        )


@contextlib.contextmanager
def opened(folder: Path, fresh: Ledger, width: int) -> Iterator[Workshop]:
    """The folder goes once the block ends well."""
    folder.mkdir(exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise DunnockError(
            f"Another run is working in {folder}. Wait for it, or name another file with -o."
        ) from None
    with lock:
        for partial in folder.glob(f".dunnock-*{PARTIAL_SUFFIX}"):
            partial.unlink()
        workshop = Workshop(folder, fresh, width)
        with contextlib.closing(workshop.corpus):
            yield workshop
        for name in (_STATE, _CORPUS):
            (folder / name).unlink()
    with contextlib.suppress(OSError):  # someone may have put a file of their own there
        (folder / _LOCK).unlink(missing_ok=True)
        folder.rmdir()
