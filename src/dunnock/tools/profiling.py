"""Where the time of a workload goes, op by op, and what this machine could do at best."""

import functools
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dunnock.backends.native import NativeBackend
from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.tools.bench import Case, in_turns

_OUTSIDE = "Python and sampling"
_PROBED_BYTES = 512 << 20  # several times the cache that a CPU's cores can reach


@dataclass(frozen=True)
class OpTime:
    """The totals of one kind of op, over a whole run."""

    op: str
    seconds: float
    bytes: float  # of weights and cache, each counted once a call
    multiply_adds: float


@dataclass(frozen=True)
class Profile:
    work: str
    steps: int
    seconds: float
    ops: list[OpTime]  # the slowest first; their times add up to `seconds`

    @property
    def total(self) -> OpTime:
        read = sum(op.bytes for op in self.ops)
        return OpTime("all", self.seconds, read, sum(op.multiply_adds for op in self.ops))


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    multiply_adds_per_second: dict[str, float]  # by weight format


def _native_backend(model: Model) -> NativeBackend:
    if not isinstance(backend := model._speaker.scheduler.backend, NativeBackend):
        raise DunnockError(
            f"--profile times the ops of the native back end, and this model runs on the "
            f"{model.backend} back end. Drop --profile, or run the model natively."
        )
    return backend


def profile(model: Model, cases: Mapping[str, Case], repeats: int) -> list[Profile]:
    """Of each case, the run whose time is the median."""
    runs = in_turns(cases, repeats, functools.partial(_profiled, _native_backend(model)))
    return [sorted(each, key=lambda run: run.seconds)[(repeats - 1) // 2] for each in runs.values()]


def _profiled(backend: NativeBackend, name: str, work: Case) -> Profile:
    backend.runner.start_profile()
    try:
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    finally:
        steps, tallies = backend.runner.stop_profile()
    by_label = defaultdict(list)
    for label, *figures in tallies:
        by_label[label].append(figures)
    ops = [OpTime(label, *np.sum(rows, axis=0).tolist()) for label, rows in by_label.items()]
    ops.append(OpTime(_OUTSIDE, seconds - sum(op.seconds for op in ops), 0, 0))
    return Profile(name, steps, seconds, sorted(ops, key=lambda op: -op.seconds))


def limits(model: Model) -> Limits:
    """With the model's instruction set and threads, for float32, int8 and its own formats."""
    backend = _native_backend(model)
    try:
        bandwidth = backend.runner.read_bandwidth(_PROBED_BYTES)
    except MemoryError:
        raise DunnockError(
            f"Measuring the memory's speed takes {_PROBED_BYTES >> 20} MB, which is not free. "
            "Free some, or drop --profile."
        ) from None
    peaks = {each.name: backend.runner.product_peak(each) for each in backend.formats()}
    return Limits(bandwidth, peaks)
