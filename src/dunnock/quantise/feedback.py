"""One matrix at 4 bits. Each weight's rounding makes up for the errors of those before it."""

import threading
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.dtypes import to_float32
from dunnock.plan import Floats, Int4
from dunnock.plan.weights import GROUP, Int4Rows, in_whole_blocks, rotate, unrotate
from dunnock.quantise.moments import Feedback, Moments

Array = NDArray[np.float32]

_LEAST_CODE, _MOST_CODE, _MOST_MULTIPLIER = -8, 7, 127
# That of a row's largest weight. Feedback and the search need room above it.
_USUAL_MULTIPLIER = 96
# The multipliers to try, as parts of the one that gives a group's largest weight the code -8.
_TRIALS = np.linspace(0.88, 1.12, 12, dtype=np.float32)[:, None]
_MOST_ROWS = 768  # at a time, so that a group's trials stay in the second-level cache
_ROWS_PER_MEASURED = 8


class Rounded(NamedTuple):
    matrix: Int4
    # Sums of squares over the inputs that were seen and a sample of the rows, kept columns aside:
    error: float  # of what rounding adds to the outputs
    signal: float  # of the outputs


def rounded(
    source: Floats,
    moments: Moments,
    kept_columns: tuple[int, ...] = (),
    abandoned: threading.Event | None = None,
) -> Rounded:
    """A large head takes many seconds, on a thread that Ctrl-C reaches only through `abandoned`."""
    rows, columns = source.shape
    feedbacks = [moments.feedback(number) for number in range(len(moments.sections))]
    whole = Int4Rows(
        np.empty((rows, in_whole_blocks(columns) // 2), np.uint8),
        np.empty((rows, in_whole_blocks(columns) // GROUP), np.int8),
        np.empty(rows, np.float32),
        np.empty((rows, len(kept_columns)), source.dtype),
    )
    error = signal = 0.0
    step = -(-rows // -(-rows // _MOST_ROWS))
    for start in range(0, rows, step):
        if abandoned and abandoned.is_set():
            raise CancelledError
        chunk = slice(start, min(start + step, rows))
        stored = source.read(chunk.start, chunk.stop)
        whole.kept[chunk] = stored[:, list(kept_columns)]
        weights = to_float32(stored).copy()
        weights[:, list(kept_columns)] = 0
        with np.errstate(all="ignore"):  # a weight that is not finite leaves its row's scale so
            codes, multipliers, scales = _round_rows(weights, moments.sections, feedbacks)
            some = slice(None, None, _ROWS_PER_MEASURED)
            steps = multipliers[some].repeat(GROUP, axis=1) * scales[some, None]
            error += _power(unrotate(codes[some] * steps, columns) - weights[some], moments)
            signal += _power(weights[some], moments)
        unsigned = (codes - _LEAST_CODE).view(np.uint8)
        whole.nibbles[chunk] = unsigned[:, ::2] | unsigned[:, 1::2] << 4
        whole.multipliers[chunk], whole.scales[chunk] = multipliers, scales

    def read(start: int, stop: int) -> Int4Rows:
        return Int4Rows._make(part[start:stop] for part in whole)

    return Rounded(Int4(source.shape, read, kept_columns, source.dtype), error, signal)


def _power(weights: Array, moments: Moments) -> float:
    parts = zip(moments.sections, moments.sums, strict=True)
    return sum(float(np.vdot(weights[:, part] @ sums, weights[:, part])) for part, sums in parts)


def _round_rows(
    weights: Array, sections: list[slice], feedbacks: list[Feedback]
) -> tuple[NDArray[np.int8], NDArray[np.int8], Array]:
    """Codes `[rows, rotated columns]`, multipliers `[rows, groups]` and scales `[rows]`."""
    rotated = rotate(weights)
    scales = np.abs(rotated).max(axis=1) / (-_LEAST_CODE * _USUAL_MULTIPLIER)
    # Columns come first from here on, so that each is contiguous.
    units = np.nan_to_num(rotated / scales[:, None], copy=False, posinf=0, neginf=0).T
    codes = np.empty(units.shape, np.int8)
    multipliers = np.empty((len(units) // GROUP, len(weights)), np.int8)
    for section, (order, shares, costs) in zip(sections, feedbacks, strict=True):
        places = section.start + order
        wanted = np.ascontiguousarray(units[places])
        errors = np.empty_like(wanted)
        for start in range(0, len(order), GROUP):
            group = slice(start, start + GROUP)
            owed = shares[group, :start] @ errors[:start]
            values, chosen = _round_group(wanted[group], owed, shares[group, group], costs[group])
            errors[group] = wanted[group] - values
            codes[places[group]] = np.rint(values / chosen)
            multipliers[places[start] // GROUP] = chosen
    return np.ascontiguousarray(codes.T), multipliers.T, scales


def _round_group(weights: Array, owed: Array, shares: Array, costs: Array) -> tuple[Array, Array]:
    """The rounded `[GROUP, rows]`, and each row's multiplier. `owed` comes from earlier groups.

    Every trial goes through the group's own feedback, so the choice rests on its true cost.
    """
    aimed = weights + owed
    highest, lowest = aimed.max(axis=0), aimed.min(axis=0)
    # There is a code -8 but no 8, so a negative multiplier suits a group that leans upwards.
    sizes = np.rint(np.maximum(highest, -lowest) / -_LEAST_CODE * _TRIALS)
    trials = sizes.clip(1, _MOST_MULTIPLIER) * np.where(highest > -lowest, -1, 1).astype(np.float32)
    reciprocals = 1 / trials  # [trials, rows]
    targets = shares @ weights + owed
    values = np.empty((GROUP, *trials.shape), np.float32)
    flat = values.reshape(GROUP, -1)
    for column, value in enumerate(values):
        np.dot(shares[column, :column], flat[:column], out=flat[column])
        np.subtract(targets[column], value, out=value)
        value *= reciprocals
        np.rint(value, out=value)
        value.clip(_LEAST_CODE, _MOST_CODE, out=value)
        value *= trials
    misses = (shares @ flat).reshape(values.shape)
    misses -= targets[:, None]
    np.square(misses, out=misses)
    best = (costs @ misses.reshape(GROUP, -1)).reshape(trials.shape).argmin(axis=0)
    rows = np.arange(len(best))
    return values[:, best, rows], trials[best, rows]
