"""What steps take on this machine just now, by their number of rows."""

import bisect
from collections import deque

# A busy machine only ever adds time, so of the latest few steps of one size the quickest counts.
_SAMPLES = 8
# So a size is known once it has been seen twice. One sighting is believed for this many steps.
_RUMOUR = 24
_EXACT_BITS = 3  # of a number of rows, so that large steps of nearly one size count as alike


def _size_of(rows: int) -> int:
    dropped = max(rows.bit_length() - _EXACT_BITS, 0)
    return rows >> dropped << dropped


class Curve:
    """Seconds by rows. Where nothing was measured it is hopeful, so that the size gets tried.

    `slope` is the hope: the least that a further row adds, as a share of a step of one.
    """

    def __init__(self, measured: dict[int, float], slope: float) -> None:
        self._slope = slope
        self._rows = rows = sorted(measured)
        self._seconds = seconds = [measured[each] for each in rows]
        # More rows are never quicker, nor slower than in proportion.
        for n in reversed(range(len(rows) - 1)):
            seconds[n] = min(seconds[n], seconds[n + 1])
        for n in range(1, len(rows)):
            seconds[n] = min(seconds[n], seconds[n - 1] * rows[n] / rows[n - 1])

    def __call__(self, rows: int) -> float:
        above = bisect.bisect_right(self._rows, rows)
        nearest, slope = max(above - 1, 0), self._slope
        growth = (1 + slope * (rows - 1)) / (1 + slope * (self._rows[nearest] - 1))
        hope = self._seconds[nearest] * growth
        if above == len(self._rows):
            if nearest:  # rows get no cheaper than they have been so far
                each = (self._seconds[-1] - self._seconds[0]) / (self._rows[-1] - self._rows[0])
                return max(hope, self._seconds[-1] + each * (rows - self._rows[-1]))
            return hope
        most = self._seconds[above]
        return min(max(hope, most * rows / self._rows[above]), most)


class StepCosts:
    def __init__(self) -> None:
        self.steps = 0
        self.sequences = 1  # in the latest step
        self.news = 0  # how often a size has been seen for the first or second time
        self._samples: dict[int, deque[float]] = {}  # by size
        self._latest: dict[int, int] = {}  # the step at which each size was last seen

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        size = _size_of(rows)
        if (samples := self._samples.get(size)) is None:
            samples = self._samples[size] = deque(maxlen=_SAMPLES)
        samples.append(max(seconds, 1e-9) * size / rows)
        self.news += len(samples) <= 2
        self.steps += 1
        self.sequences, self._latest[size] = sequences, self.steps

    def skip(self, steps: int) -> None:
        """So many go unmeasured."""
        self.steps += steps

    def knows(self, rows: int) -> bool:
        return len(self._samples.get(_size_of(rows), ())) > 1

    def forget(self, *, after: int) -> None:
        """Drops the sizes that none of that many latest steps had."""
        for size in [size for size, step in self._latest.items() if self.steps - step >= after]:
            del self._samples[size], self._latest[size]

    def curve(self, slope: float) -> Curve | None:
        known = {size: min(each) for size, each in self._samples.items() if self.knows(size)}
        if not known:
            return None
        fewest = min(known)
        for size, (first, *others) in self._samples.items():
            is_recent = not others and self.steps - self._latest[size] < _RUMOUR
            if is_recent and first < known[fewest] * size / fewest:  # or else it was a stall
                known[size] = first
        return Curve(known, slope)
