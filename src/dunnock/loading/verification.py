"""Whether a plan, on the back end that will run it, computes what a module computes.

Most plans agree to rounding on every row, and that settles it. For the rest, the module shows how
far rounding errors alone move its logits, and the plan may be off by a small multiple of that.
"""

import itertools
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.module.calls import Caller, Logits
from dunnock.backends.module.comparing import SAME, distances, random_ids
from dunnock.engine import Feed, Job, Lease, Method, Scheduler
from dunnock.notices import Progress
from dunnock.plan import Plan, Ternary, ops


class _Limits(NamedTuple):
    """Distances, in units of the logits' spread."""

    median: float
    worst: float


_TIGHT = _Limits(SAME, 1e-3)
# However sensitive a module is, it excuses no more than these.
_LOOSEST_IF_SMOOTH = _Limits(2e-3, 2e-2)
_LOOSEST_IF_JUMPY = _Limits(0.2, 0.5)
_TIMES_THE_NOISE = 4
_GROSS = 0.05  # more than a flipped rounding gives in a small model
_MOST_GROSS_ROWS = 0.01

_CHEAP = 10**9  # parameters times tokens: a few hundredths of a second
_TOKEN_BUDGET = 10**10  # likewise, for the extra prefixes of one text
_LONGEST_PREFIX_AT_ANY_COST = 65
_MOST_EXTRA_PREFIXES = 24
_AWKWARD_LENGTH = 128
_END_IDS = 4  # at each end of a vocabulary, where special tokens usually are
_CHUNK_ROWS = 128
_SINGLE_STEPS = 4

_Distances = NDArray[np.float32]


@dataclass(frozen=True)
class Agreement:
    matches: bool
    median: float
    worst: float
    worst_position: int
    rows: int
    length: int

    def __str__(self) -> str:
        return (
            f"over {self.rows:,} rows of logits on texts of {self.length:,} tokens, the median "
            f"difference is {self.median:.1e} of their spread, and the worst {self.worst:.1e}, at "
            f"position {self.worst_position}"
        )


class _Probe(NamedTuple):
    """One sequence for the engine, and what the module says of it."""

    ids: list[int]
    feeds: list[tuple[int, int]]  # each one's end, and how many of its last rows are compared
    expected: Callable[[], Logits]

    @property
    def positions(self) -> list[int]:
        return [position for end, rows in self.feeds for position in range(end - rows, end)]


def verify(
    plan: Plan, scheduler: Scheduler, caller: Caller, length: int, notable: Collection[int] = ()
) -> Agreement:
    """Compares them on texts of this length and their prefixes. `notable` ids get extra use.

    A step, which has been found to agree with `forward`, may differ from it by more than rounding.
    It is enough to match either.
    """
    agreement = _compared(plan, scheduler, caller, length, notable, _probes)
    if agreement.matches or not caller.model.stepper:
        return agreement
    return _compared(plan, scheduler, caller, length, notable, _probes_by_steps)


def _compared(
    plan: Plan,
    scheduler: Scheduler,
    caller: Caller,
    length: int,
    notable: Collection[int],
    probes_of: Callable[[Caller, random.Random, list[int]], list[_Probe]],
) -> Agreement:
    generator = random.Random(3)  # not capture's tokens, but the same verdict each time
    cheap, jumpy = caller.parameters * length <= _CHEAP, _is_jumpy(plan)
    first, most = (4, 7) if cheap else (2, 3)
    loosest = _LOOSEST_IF_JUMPY if jumpy else _LOOSEST_IF_SMOOTH
    rows, count = caller.model.rows, most if jumpy else first
    every_ids = [random_ids(generator, rows, length) for _ in range(count - 1)]
    short = min(length, max(_AWKWARD_LENGTH, caller.model.shortest))
    every_ids.insert(1, _awkward_ids(generator, rows, short, notable))
    texts = [probes_of(caller, generator, ids) for ids in every_ids]

    with Progress("Verifying", first) as progress:
        errors = []
        for done, probes in enumerate(texts[:first]):
            progress.reach(done)
            errors.append(np.concatenate([_engine_errors(scheduler, each) for each in probes]))
    matches = all(np.median(e) <= _TIGHT.median and e.max() <= _TIGHT.worst for e in errors)
    if not matches and min(map(np.median, errors)) <= loosest.median:
        with Progress("Verifying more closely", len(texts)) as progress:
            noises = []
            for done, probes in enumerate(texts):
                progress.reach(done)
                if done >= first:
                    errors.append(np.concatenate([_engine_errors(scheduler, p) for p in probes]))
                noises.append(np.concatenate([_noise(caller, each) for each in probes]))
        matches = _is_within(errors, _allowed(noises, loosest), jumpy)

    every = np.concatenate(errors)
    positions = [position for probes in texts for probe in probes for position in probe.positions]
    median, worst = float(np.median(every)), int(every.argmax())
    return Agreement(matches, median, float(every[worst]), positions[worst], len(every), length)


def _awkward_ids(
    generator: random.Random, rows: int, length: int, notable: Collection[int]
) -> list[int]:
    """What even draws seldom give: special tokens, the highest ids, and runs of one.

    It opens with an ordinary token. A text of only padding so far has no meaning in most models.
    """
    compared = sorted(token for token in notable if 0 <= token < rows)
    ends = [token % rows for near in range(_END_IDS) for token in (near, -1 - near)]
    special = [*generator.sample(compared, min(len(compared), length // 4)), *ends]
    ordinary = [token for token in random_ids(generator, rows, 16) if token not in special]
    ids = ordinary[:1]
    for token in itertools.cycle(special):
        if len(ids) >= length:
            break
        ids += [token] * generator.choice((1, 1, 3))
        ids += random_ids(generator, rows, generator.choice((0, 1, 2)))
    return ids[:length]


def _is_jumpy(plan: Plan) -> bool:
    """Whether it rounds or routes, so that the smallest difference can flip a choice."""
    for op in (value.op for value in plan.nested_values):
        functions = {each.function for each in op.program} if isinstance(op, ops.Map) else set()
        if (
            isinstance(op, ops.TopK)
            or functions & {"round", "floor"}
            or any(isinstance(matrix, Ternary) for matrix in ops.matrices_of(op))
        ):
            return True
    return False


def _allowed(noises: list[_Distances], loosest: _Limits) -> _Limits:
    noise = _Limits(*(float(np.mean([of(each) for each in noises])) for of in (np.median, np.max)))
    return _Limits(*np.clip(_TIMES_THE_NOISE * np.array(noise), _TIGHT, loosest).tolist())


def _is_within(errors: list[_Distances], limits: _Limits, jumpy: bool) -> bool:
    """A flip spoils the rest of one text, by chance. A fault shows in most, or in many rows."""
    of_texts = np.median if jumpy else np.max
    every = np.concatenate(errors)
    gross = np.count_nonzero(every > max(limits.worst, _GROSS))
    return bool(
        np.isfinite(every).all()
        and of_texts([np.median(each) for each in errors]) <= limits.median
        and of_texts([each.max() for each in errors]) <= limits.worst
        and gross <= max(_MOST_GROSS_ROWS * len(every), 1)
    )


def _probes_by_steps(caller: Caller, _: random.Random, ids: list[int]) -> list[_Probe]:
    return [_Probe(ids, _chunks(len(ids)), lambda: caller.steps(ids, len(ids))[0])]


def _probes(caller: Caller, generator: random.Random, ids: list[int]) -> list[_Probe]:
    model, length = caller.model, len(ids)
    longest = min(length, model.context or length)  # that `forward` takes
    probes = []
    if longest < length:
        probes += _probes_by_steps(caller, generator, ids)
    elif model.all_positions:
        probes.append(_Probe(ids, _chunks(length), lambda: caller.forward(ids)))

    # Runs on prefixes show what depends on a text's length, which one whole run cannot.
    affordable = max(_TOKEN_BUDGET // max(caller.parameters, 1), _LONGEST_PREFIX_AT_ANY_COST)
    ends = {1, *(2**power + 1 for power in range(24) if 2**power < longest // 2)}
    if longest == length and model.all_positions:
        ends = {end for end in ends if end <= affordable}
    else:
        extra = min(affordable // longest, _MOST_EXTRA_PREFIXES)
        ends |= {longest, *generator.choices(range(1, longest + 1), k=extra)}
    kept = sorted({max(end, model.shortest) for end in ends})
    # Every other one is reached by a prefill that wants nothing, and then a step of one token.
    feeds = []
    for number, end in enumerate(kept):
        feeds += [(end - 1, 0), (end, 1)] if number % 2 and end - 1 not in kept else [(end, 1)]

    def last_rows() -> Logits:
        return np.array([caller.forward(ids[:end])[-1].copy() for end in kept])

    return [*probes, _Probe(ids, feeds, last_rows)]


def _chunks(length: int) -> list[tuple[int, int]]:
    """Prefills of every row, with single steps in the middle and at the end."""
    singles = (stop - back for stop in (length // 2, length) for back in range(_SINGLE_STEPS + 1))
    ends = sorted(end for end in {*range(0, length, _CHUNK_ROWS), *singles} if end > 0)
    return [(end, end - start) for start, end in zip([0, *ends], ends, strict=False)]


def _engine_errors(scheduler: Scheduler, probe: _Probe) -> _Distances:
    """A chunk at a time, so that only the module's logits are ever held whole."""
    expected, errors = probe.expected(), []

    def method(lease: Lease) -> Method:
        sequence, row = lease.start(reusable=False), 0
        for end, rows in probe.feeds:
            feed = Feed(sequence, probe.ids[len(sequence.tokens) : end], rows)
            yield [feed]
            if rows:
                errors.append(distances(feed.output("logits"), expected[row : row + rows]))
                row += rows

    job = Job(method, scheduler.pool.needed_for(len(probe.ids)))
    scheduler.submit(job)
    scheduler.drive(lambda: job.done)
    if job.error:
        raise job.error
    return np.concatenate(errors)


def _noise(caller: Caller, probe: _Probe) -> _Distances:
    with caller.jittered():
        jittered = probe.expected().copy()
    return distances(jittered, probe.expected())
