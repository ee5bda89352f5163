"""What decoding costs beside the weights: time in Python, and memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from commands import cost_of, dunnock_run
from contest import Row
from entrants import EIGHT, STORED, Entrants
from results import Figure

import dunnock
from dunnock.decoding import sampler

_PASSES = ("reset", "keep_best", "keep_count", "draw", "logprob")


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        clock = time.perf_counter

        def timed(*arguments: Any) -> Any:
            started = clock()
            result = function(*arguments)
            self.seconds += clock() - started
            return result

        return timed


def _between_runs(
    model: dunnock.Model, tokens: int, run: Callable[..., Any]
) -> tuple[float, float]:
    """Microseconds per step in Python, and in the passes, with `run` as the back end."""
    running, passes = _Stopwatch(), _Stopwatch()
    methods = {name: passes.around(getattr(sampler.Candidates, name)) for name in _PASSES}
    with (
        mock.patch.object(model._speaker.scheduler, "_run", running.around(run)),
        mock.patch.object(sampler, "Candidates", type("Timed", (sampler.Candidates,), methods)),
    ):
        started = time.perf_counter()
        model.generate([0], max_tokens=tokens, ignore_eos=True)
        python = time.perf_counter() - started - running.seconds - passes.seconds
    return 1e6 * python / tokens, 1e6 * passes.seconds / tokens


def _python_share(model: dunnock.Model, tokens: int = 256) -> dict[str, float]:
    """Microseconds per step. Python's figures include the request's set-up and the stopwatches.

    In a real generation, milliseconds pass between two turns of Python, and its code and data have
    left the CPU's caches. Replaying one step's logits shows the cost without that.
    """
    run = model._speaker.scheduler._run
    recorded = []

    def replay(*arguments: Any) -> Any:
        if not recorded:
            recorded.append(run(*arguments))
        return recorded[0]

    cold, passes = _between_runs(model, tokens, run)
    # Replaying writes no keys, so its pages must not be offered to later prompts.
    with mock.patch.object(model._speaker.scheduler.pool, "publish"):
        warm, _ = _between_runs(model, tokens, replay)
    return {
        "Python per decode step": cold,
        "The same, with the model's work replayed": warm,
        "Passes over the vocabulary, in C++": passes,
    }


def overheads(entrants: Entrants) -> Row:
    shares = [_python_share(entrants.model(EIGHT)) for _ in range(entrants.rounds)]
    for what in shares[0]:
        yield Figure(what, statistics.median(share[what] for share in shares), "us")
    for width in (EIGHT, STORED):
        flags = ("--ignore-eos", "--bits", width.bits, "--threads", entrants.threads)
        peak = cost_of(*dunnock_run(entrants.source, "Hello", *flags)).peak_megabytes
        yield Figure(f"Peak memory for 256 tokens, {width.name}", peak, "MB")
