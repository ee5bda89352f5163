"""Runs cases under caps, in a process that may die of one. It reports in lines of JSON.

Its arguments are the folder that holds `seeds`, a target, and the first and the end of its cases.
"""

import faulthandler
import json
import logging
import os
import resource
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path
from random import Random

from dunnock import DunnockError
from fuzz.targets import TARGETS

CPU_SECONDS = 5  # for one case. A busy machine does not stretch these.
WALL_SECONDS = 200  # for a case that waits
MOST_RESIDENT = 700 << 20
MOST_MAPPED = 4 << 30


def spoiled(root, target, number):
    """The folder of a case, which depends on nothing but its target and its number."""
    random, folder = Random(f"{target} {number}"), root / "case"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(random.choice(sorted((root / "seeds" / target).iterdir())), folder)
    TARGETS[target].spoil(folder, random)
    return folder


def outcome_of(use, folder):
    """Whether it ran or was refused, or else a traceback."""
    try:
        use(folder)
    except DunnockError as error:
        cause = error
        while cause and not isinstance(cause, MemoryError):
            cause = cause.__context__
        # Without the cap, that allocation might have gone ahead.
        is_huge = cause or "not enough memory" in str(error)
        return traceback.format_exc() if is_huge else "refused"
    except BaseException:  # a Rust library's panic is no Exception
        return traceback.format_exc()
    return "ran"


def _peak_bytes():
    if (status := Path("/proc/self/status")).exists():  # Linux's rusage starts at the parent's peak
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(root, target, first, end):
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    os.fsync = lambda _: None  # it would take most of the time
    logging.disable()
    warnings.filterwarnings("error", module="dunnock")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and "ASAN_OPTIONS" not in os.environ:  # a sanitizer maps terabytes
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MAPPED, MOST_MAPPED))
    faulthandler.enable()
    for alarm in (signal.SIGPROF, signal.SIGALRM):  # they end the process, even in native code
        faulthandler.register(alarm, chain=True)
    for number in range(int(first), int(end)):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WALL_SECONDS)
        outcome = outcome_of(TARGETS[target].use, spoiled(Path(root), target, number))
        if (peak := _peak_bytes()) > MOST_RESIDENT:
            sys.exit(f"It took {peak >> 20} MB of memory.")
        print(json.dumps(outcome), file=reports)


if __name__ == "__main__":
    main(*sys.argv[1:])
