"""Spoils sound files, and reports each that ends in neither a result nor a DunnockError."""

import argparse
import contextlib
import logging
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from fuzz import worker
from fuzz.running import SOUND, outcomes, report
from fuzz.targets import TARGETS


def _arguments():
    caps = f"A case has {worker.CPU_SECONDS} s of CPU and {worker.MOST_RESIDENT >> 20} MB."
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__, epilog=caps)
    parser.add_argument("targets", nargs="*", help=f"by default all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=60, help="for each target (60)")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case (0)")
    parser.add_argument("--case", type=int, help="run this one alone, and keep its files")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    return arguments


def _fuzz(root, target, numbers, seconds):
    """The count of faults. Of those that end alike, only the first is shown."""
    counts, seen, deadline = Counter(), set(), time.monotonic() + seconds
    with contextlib.closing(outcomes(root, target, numbers)) as results:
        for number, outcome in results:
            counts[outcome if outcome in SOUND else "faults"] += 1
            place = tuple(re.findall(r'File "(.*)", line (\d+)', outcome)[-8:])
            if outcome not in SOUND and place not in seen:
                seen.add(place)
                print(report(target, number, outcome), flush=True)
            if time.monotonic() > deadline:
                break
    tally = ", ".join(f"{counts[name]} {name}" for name in (*SOUND, "faults"))
    print(f"{target}, cases {numbers.start} to {number}: {tally}", flush=True)
    return counts["faults"]


def main():
    arguments = _arguments()
    from fuzz import seeds  # it imports PyTorch, which --help need not wait for

    logging.disable()  # what is assumed of the seeds
    root, case = Path(tempfile.mkdtemp(prefix="dunnock-fuzz-")), arguments.case
    numbers = range(arguments.first, sys.maxsize) if case is None else range(case, case + 1)
    try:
        seeds.make(root / "seeds")
        targets = arguments.targets or TARGETS
        return any([_fuzz(root, each, numbers, arguments.seconds) for each in targets])  # noqa: C419
    finally:
        if case is None:
            shutil.rmtree(root)
        else:
            print(f"Its files are in {root / 'case'}")


sys.exit(main())
