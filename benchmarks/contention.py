"""Decoding while another process wants one of the same cores."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from functools import partial

from contest import Contest, Measure, Rival, Row
from entrants import EIGHT, Entrants
from llama_cpp import LlamaCpp

# It ends with its parent, even if that is killed.
_BUSY = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(1_000_000))
"""


def _crowded(threads: int, measure: Measure) -> float:
    """Every CPU that the threads would leave idle is filled, and then one more process runs."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with contextlib.ExitStack() as stack:
        for _ in range(max(cpus - threads, 0) + 1):
            busy = subprocess.Popen([sys.executable, "-c", _BUSY], stdout=subprocess.PIPE)
            stack.enter_context(busy)
            stack.callback(busy.kill)
            busy.stdout.readline()
        return measure()


def contention(entrants: Entrants) -> Row:
    """With 2 threads, a fair share of the cores is between a half and two thirds."""
    tokens = max(entrants.tokens // 4, 1)  # few, as a peer may collapse
    alone = partial(entrants.workloads(EIGHT).decode, tokens)
    crowded = partial(partial, _crowded, entrants.threads)
    rivals = [Rival("Dunnock, undisturbed", {"": alone})]
    for rival in entrants.llama(EIGHT, LlamaCpp.decode, None, tokens=tokens):
        settings = {name: crowded(measure) for name, measure in rival.settings.items()}
        rivals.append(dataclasses.replace(rival, name=f"{rival.name}, likewise", settings=settings))
    yield Contest("Decode beside a busy process, 8 bits", crowded(alone), rivals)
