"""Folders and disks that really refuse to be written, whoever runs the tests."""

import contextlib
import ctypes
import errno
import os
import sys

import numpy as np
import pytest

import dunnock
from dunnock.cli.main import main
from dunnock.loading import calibration
from support.commands import dunnock_command, started
from support.models import random_ids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's ways to refuse")

IDS = random_ids(20)
CAPABILITIES_VERSION_3, OVERRIDE_PERMISSIONS = 0x20080522, 1 << 1


@contextlib.contextmanager
def bound_by_permissions():
    """Root ignores a file's mode by a capability, which a thread can lay down for a while."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITIES_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~OVERRIDE_PERMISSIONS
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)


@contextlib.contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        with bound_by_permissions():
            with pytest.raises(PermissionError):
                (folder / "probe").touch()
            yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def room_for(size):
    """Run in a new process, this makes the kernel fail a write part of the way through."""
    import resource

    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def calibrated(monkeypatch):
    """Loads at 4 bits, which is cached, and gives the logits."""
    monkeypatch.setattr(calibration, "_TOKENS", 2048)
    monkeypatch.setattr(calibration, "_HELD_OUT_TOKENS", 256)
    return lambda folder, **more: dunnock.load(folder, "bytes", bits=4, threads=1, **more).logits(
        IDS
    )


def test_a_read_only_cache_that_is_empty_is_a_notice(tiny_folder, cache_folder, calibrated, caplog):
    with read_only(cache_folder):
        logits = calibrated(tiny_folder)
    assert "Permission denied" in caplog.text
    assert "DUNNOCK_CACHE_DIR" in caplog.text
    np.testing.assert_array_equal(logits, calibrated(tiny_folder))


def test_a_read_only_cache_still_gives_what_it_holds(tiny_copy, cache_folder, calibrated, caplog):
    expected, before = calibrated(tiny_copy), files_in(cache_folder)
    with read_only(cache_folder), read_only(tiny_copy):
        np.testing.assert_array_equal(calibrated(tiny_copy), expected)
        assert "cannot be kept" not in caplog.text
        calibrated(tiny_copy, settings={"context": 99})
        assert "cannot be kept" in caplog.text
    assert files_in(cache_folder) == before


def test_packing_into_a_read_only_folder(tiny_folder, tmp_path, capsys):
    with read_only(tmp_path):
        status = main(["pack", str(tiny_folder), "--tokenizer=bytes", f"--output={tmp_path}/pack"])
    assert status == 2
    assert "Permission denied" in capsys.readouterr().err


def test_a_disk_that_fills_under_a_pack_leaves_the_old_one(tiny_folder, tmp_path):
    arguments = ["pack", str(tiny_folder), "--tokenizer=bytes", f"--output={tmp_path}/pack"]
    assert main([*arguments, "--bits=8"]) == 0
    before = files_in(tmp_path)
    status, _, errors = dunnock_command(*arguments, preexec_fn=room_for(100_000))
    assert (status, files_in(tmp_path) == before) == (2, True)
    assert errors.splitlines()[-1].startswith(f"dunnock: Cannot write {tmp_path}/pack: File too")


def test_a_disk_that_fills_under_the_output(tiny_folder):
    arguments = "run", tiny_folder, "--tokenizer", "bytes", "-p", "Hi", "--quiet"
    with open("/dev/full", "wb") as full, started(*arguments, stdout=full) as process:
        errors = process.communicate(timeout=120)[1].decode()
    assert errors == f"dunnock: Cannot write the output: {os.strerror(errno.ENOSPC)}.\n"
    assert process.returncode == 2
