"""The first cases of each target, and that the harness would see a fault."""

from collections import Counter

import pytest

from fuzz import seeds, worker
from fuzz.running import SOUND, outcomes, report
from fuzz.targets import TARGETS

CASES = 100

# Case n does the nth of these, in place of opening its files.
FAULTY_WORKER = """
import os, signal, sys
from dunnock import DunnockError
from fuzz import targets, worker

def hidden():
    try:
        raise MemoryError
    except MemoryError:
        raise DunnockError("It is damaged.") from None

def spin():
    signal.setitimer(signal.ITIMER_PROF, 0.01)
    while True: pass

def greedy():
    worker.MOST_RESIDENT = 1

acts = [lambda: 1 / 0, os.abort, hidden, spin, greedy, lambda: None]
worker.spoiled = lambda root, target, number: number
targets.TARGETS["faulty"] = targets.Target(None, lambda number: acts[number]())
worker.main(*sys.argv[1:])
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    seeds.make(folder / "seeds")
    return folder


@pytest.mark.parametrize("target", TARGETS)
def test_each_case_runs_or_is_refused(root, target):
    results = dict(outcomes(root, target, range(CASES)))
    faults = [report(target, n, each) for n, each in results.items() if each not in SOUND]
    assert not faults, "\n".join(faults)
    # Otherwise the changes are too slight, or the seeds are not sound.
    counts = Counter(results.values())
    assert min(counts["ran"], counts["refused"]) >= CASES / 10


def test_the_seeds_are_the_same_each_time(root, tmp_path):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*/*")}

    seeds.make(tmp_path)
    assert files(tmp_path) == files(root / "seeds") != {}


def test_a_case_can_be_made_again(root):
    def files(number):
        return [
            path.read_bytes() for path in sorted(worker.spoiled(root, "packs", number).iterdir())
        ]

    assert files(3) == files(3) != files(4)


def test_every_kind_of_fault_is_reported_and_outlived(tmp_path):
    results = [each for _, each in outcomes(tmp_path, "faulty", range(6), ("-c", FAULTY_WORKER))]
    signs = [
        "ZeroDivisionError",
        "status -6",
        "It is damaged",
        "out of time",
        "MB of memory",
        "ran",
    ]
    assert [sign in each for sign, each in zip(signs, results, strict=True)] == [True] * 6
