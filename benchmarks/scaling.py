"""How time and memory grow with ten times the work. As a script, it runs one job."""

import random
import sys
import time
from functools import partial

from commands import cost_of
from contest import Contest, Rival, Row
from entrants import EIGHT, Entrants
from results import Figure

import dunnock
from dunnock.tools.bench import _SAMPLING

_SIZES = {"prompt tokens": 200, "prompts": 8, "samples": 8}
_GROWTH = 10
_SHORT = 8  # tokens in each of many prompts, and in each answer


def _seconds(model: dunnock.Model, what: str, size: int) -> float:
    def prompt(length: int) -> list[int]:
        return random.choices(range(model._speaker.vocabulary), k=length)

    started = time.perf_counter()
    match what:
        case "prompt tokens":
            model.generate(prompt(size), max_tokens=1, **_SAMPLING)
        case "prompts":
            model.batch([prompt(_SHORT) for _ in range(size)], max_tokens=_SHORT, **_SAMPLING)
        case "samples":
            model.candidates(prompt(_SHORT), samples=size, max_tokens=_SHORT, **_SAMPLING)
    return time.perf_counter() - started


def scaling(entrants: Entrants) -> Row:
    """Attention is quadratic, so ten times the prompt is more than ten times the arithmetic."""
    for what, size in _SIZES.items():
        job = partial(_seconds, entrants.model(EIGHT), what)
        small = Rival(f"{size} {what}", {"": partial(job, size)})
        large = _GROWTH * size
        yield Contest(f"{large:,} {what}, 8 bits", partial(job, large), [small], "s")
        for each in (size, large):
            cost = cost_of(sys.executable, __file__, entrants.folder, entrants.threads, what, each)
            yield Figure(f"Peak memory for {each:,} {what}, 8 bits", cost.peak_megabytes, "MB")


if __name__ == "__main__":
    source, threads, what, size = sys.argv[1:]
    _seconds(dunnock.load(source, bits=EIGHT.bits, threads=int(threads)), what, int(size))
