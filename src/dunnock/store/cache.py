"""Captured and calibrated models, kept in the user's cache folder so that each is made once."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import dunnock
from dunnock.dtypes import name_of
from dunnock.errors import DunnockError, shown
from dunnock.files import file_digest
from dunnock.notices import notice
from dunnock.plan import Plan
from dunnock.store.container import PARTIAL_SUFFIX, VERSION, Entry, as_json
from dunnock.store.matrices import Entries
from dunnock.store.models import Stored, read_model, write_model
from dunnock.store.plans import PlanWriter

_DEFAULT_GB = 5
_SUFFIX = ".dunnock"
_MOST_SECONDS_TO_WAIT = 120


class _Entry:
    _name: str  # of what it holds
    _makers: tuple[str, ...]  # Dunnock's own files that shape it, as patterns

    def __init__(self, weights: Sequence[Path], key: Mapping[str, object]) -> None:
        import pprint

        import xxhash

        self._started = time.time_ns()
        self._weights = list(weights)
        self._limit = _limit()
        package = Path(__file__).parents[1]
        own = [path for pattern in self._makers for path in package.glob(pattern)]
        hashes = [file_digest(path) for path in (*weights, *sorted(own))]
        everything = pprint.pformat([dunnock.__version__, VERSION, hashes, dict(key)])
        self._path = _folder() / (xxhash.xxh3_128_hexdigest(everything.encode()) + _SUFFIX)

    def find(self) -> Stored | None:
        """None if the entry is absent, damaged or stale."""
        if not self._limit:
            return None
        try:
            stored, sources = read_model(self._path)
            if any(file_digest(Path(source)) != recorded for source, recorded in sources.items()):
                return None
        except DunnockError:
            return None
        with contextlib.suppress(OSError):
            # The time of access orders eviction. That of writing must stay, as readers watch it.
            os.utime(self._path, ns=(time.time_ns(), self._path.stat().st_mtime_ns))
        return stored

    def keep(self, stored: Stored, sources: Sequence[Path]) -> Stored:
        """The entry, reopened, or else `stored` itself if it cannot be kept."""
        import filelock

        if not self._limit:
            return stored
        folder = self._path.parent
        try:
            hashes = {os.path.abspath(source): file_digest(source) for source in sources}
            if changed := [path for path in (*self._weights, *sources) if self._is_new(path)]:
                raise DunnockError(f"{changed[0]} changed while it was made.")
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / "lock", timeout=_MOST_SECONDS_TO_WAIT):
                for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):  # of a writer that was killed
                    partial.unlink()
                write_model(self._path, stored, hashes)
                self._evict()
                return read_model(self._path)[0]
        except OSError as error:
            if kept := self.find():  # another process has it open, so Windows cannot replace it
                return kept
            cause = error.strerror or "another process holds its lock"
            notice(
                f"The {self._name} cannot be kept in {folder} ({cause}), so the next run will "
                "make it again. DUNNOCK_CACHE_DIR names another folder."
            )
        except DunnockError as error:
            notice(f"The {self._name} is not kept, so the next run will make it again. {error}")
        return stored

    def _is_new(self, path: Path) -> bool:
        """If so, its hash may not be of what the capture read."""
        status = path.stat()  # on Windows, its ctime is when the file was created
        times = status.st_ctime_ns, status.st_mtime_ns
        return any(self._started < each <= time.time_ns() for each in times)

    def _evict(self) -> None:
        """The least recently used go first. The new entry stays, however large it is."""
        entries = {path: path.stat() for path in self._path.parent.glob(f"*{_SUFFIX}")}
        total = sum(status.st_size for status in entries.values())
        for path in sorted(entries, key=lambda path: entries[path].st_atime_ns):
            if total > self._limit and path != self._path:
                with contextlib.suppress(PermissionError):  # Windows keeps one that is in use
                    path.unlink()
                    total -= entries[path].st_size


class CaptureCache(_Entry):
    """The entry for one set of weights and one key. Make it before either is read for a capture."""

    _name = "capture"
    _makers = ("capture/**/*.py", "usercode/**/*.py", "plan/**/*.py")


class CalibrationCache(_Entry):
    """The entry for a plan at 4 bits. It is found by the plan's content, whatever its source."""

    _name = "4-bit model"
    _makers = ("quantise/*.py", "loading/calibration.py", "loading/self_sampling.py")

    def __init__(self, plan: Plan, key: Mapping[str, object]) -> None:
        super().__init__([], {**key, "plan": _digest(plan)})


def _digest(plan: Plan) -> str:
    """Of its ops and every weight."""
    import xxhash

    def hashed(entry: Entry) -> tuple[str, tuple[int, ...], str]:
        digest = xxhash.xxh3_128()
        for content in entry.contents():
            digest.update(content)
        return name_of(entry.dtype), tuple(map(int, entry.shape)), digest.hexdigest()

    entries = Entries()
    writer = PlanWriter(entries)
    records = [writer.plan(plan), writer.ops, writer.matrices, list(map(hashed, entries.values()))]
    return xxhash.xxh3_128_hexdigest(as_json(records))


def _folder() -> Path:
    import platformdirs

    usual = platformdirs.user_cache_dir("dunnock", appauthor=False)
    root = os.environ.get("DUNNOCK_CACHE_DIR") or usual
    return Path(os.path.expanduser(root), "captures")


def _limit() -> float:
    text = os.environ.get("DUNNOCK_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if (gigabytes := float(text)) >= 0:
            return gigabytes * 1e9
    raise DunnockError(
        f"DUNNOCK_CACHE_GB must be a number of gigabytes, or 0 for no cache, not {shown(text)}."
    )
