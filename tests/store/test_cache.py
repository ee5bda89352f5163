"""The cache gives back only what is current, and stays within its limit."""

import dataclasses
import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dunnock import DunnockError
from dunnock.store import CaptureCache
from support.stored import sample, spelled_out


@pytest.fixture
def files(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"weights")
    (tmp_path / "model.py").write_text("width = 8")
    return tmp_path / "model.pt", tmp_path / "model.py"


@pytest.fixture
def cache(files):
    return lambda **key: CaptureCache([files[0]], {"code": "model.py", **key})


def entries(cache_folder):
    return [path for path in (cache_folder / "captures").iterdir() if path.name != "lock"]


def test_an_entry_is_found_by_content(cache, files):
    assert cache().find() is None
    original = sample()
    kept = cache().keep(original, [files[1]])
    for path in files:
        path.write_bytes(path.read_bytes())
    assert kept is not original
    assert spelled_out(cache().find().plan) == spelled_out(kept.plan) == spelled_out(original.plan)


def test_an_entry_that_cannot_be_replaced_is_used(cache, files, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    cache().keep(original := sample(), [files[1]])
    monkeypatch.setattr(os, "replace", refuse)
    assert cache().keep(original, [files[1]]) is not original
    assert not caplog.text
    assert cache(heads=2).keep(original, [files[1]]) is original
    assert "Access is denied" in caplog.text


@pytest.mark.parametrize("change", ["weights", "source", "no source", "key", "version", "damage"])
def test_a_stale_or_damaged_entry_is_rebuilt(cache, files, cache_folder, monkeypatch, change):
    cache(heads=1).keep(sample(), [files[1]])
    if change in ("weights", "source"):
        path = files[change == "source"]
        status = path.stat()
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "no source":
        files[1].unlink()
    elif change == "version":
        monkeypatch.setattr("dunnock.__version__", "99")
    elif change == "damage":
        (entry,) = entries(cache_folder)
        entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    heads = 2 if change == "key" else 1
    assert cache(heads=heads).find() is None
    cache(heads=heads).keep(sample(), [])
    assert cache(heads=heads).find().context == sample().context


@pytest.mark.parametrize("which", [0, 1])
def test_nothing_is_kept_of_a_file_that_changed_meanwhile(cache, files, caplog, which):
    begun, original = cache(), sample()
    time.sleep(0.05)  # files are stamped by a coarse clock
    files[which].write_bytes(b"newer")
    assert begun.keep(original, [files[1]]) is original
    assert f"{files[which]} changed" in caplog.text
    assert begun.find() is None


def test_the_least_recently_used_go_first(cache, cache_folder, monkeypatch):
    first = cache(n=0).keep(sample(), [])
    size = entries(cache_folder)[0].stat().st_size
    monkeypatch.setenv("DUNNOCK_CACHE_GB", str(3.5 * size / 1e9))
    for number in (1, 2):
        cache(n=number).keep(sample(), [])
    (cache_folder / "captures/.dunnock-killed.partial").touch()
    assert cache(n=0).find()
    cache(n=3).keep(sample(), [])
    assert [bool(cache(n=n).find()) for n in range(4)] == [True, False, True, True]
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "1e-9")
    cache(n=4).keep(sample(), [])
    assert len(entries(cache_folder)) == 1
    assert cache(n=4).find()
    assert spelled_out(first.plan) == spelled_out(sample().plan)  # evicted while it was in use


def test_as_on_windows_which_has_no_preadv_and_keeps_an_open_file(cache, monkeypatch, caplog):
    def in_use(path):
        raise PermissionError(errno.EACCES, "The file is being used by another process")

    monkeypatch.delattr(os, "preadv", raising=False)
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "1e-9")
    cache(n=0).keep(sample(), [])
    monkeypatch.setattr(Path, "unlink", in_use)
    kept = cache(n=1).keep(original := sample(), [])
    assert kept is not original
    assert spelled_out(kept.plan) == spelled_out(original.plan)
    assert not caplog.text


def test_a_limit_of_nothing_or_of_nonsense(cache, cache_folder, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "0")
    assert cache().keep(original := sample(), []) is original
    assert not list(cache_folder.iterdir())
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "lots")
    with pytest.raises(DunnockError, match=r"DUNNOCK_CACHE_GB.*'lots'"):
        cache()


def test_a_full_disk_or_a_bad_folder_is_only_a_notice(
    cache, files, cache_folder, monkeypatch, caplog
):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    original = dataclasses.replace(sample(), tokenizer=None)
    monkeypatch.setattr("os.fsync", full)
    assert cache().keep(original, []) is original
    assert "No space left" in caplog.text
    assert not entries(cache_folder)
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(files[1]))
    assert cache().find() is None
    assert cache().keep(original, []) is original
    assert "Not a directory" in caplog.text


FILLER = """
import sys
from pathlib import Path
from dunnock.store import CaptureCache
from support.stored import sample, spelled_out

original = sample()
print(flush=True)
input()
for number in range(12):
    cache = CaptureCache([Path(sys.argv[1])], {"n": number % 3})
    for stored in filter(None, [cache.find(), cache.keep(original, [])]):
        assert stored is not original and spelled_out(stored.plan) == spelled_out(original.plan)
"""


def test_two_processes_fill_and_evict_at_once(files, cache_folder, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_GB", "3e-5")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    command, pipe = [sys.executable, "-c", FILLER, files[0]], subprocess.PIPE
    fillers = [subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(2)]
    for filler in fillers:
        filler.stdout.readline()
    for filler in fillers:
        filler.stdin.write(b"\n")
    for filler in fillers:
        filler.communicate(timeout=120)
    assert [filler.returncode for filler in fillers] == [0, 0]
    assert len(entries(cache_folder)) == 2
