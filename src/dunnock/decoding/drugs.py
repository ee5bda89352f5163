"""DRuGS: the options, as a dose for each site of a model."""

import bisect
import hashlib
import math
from collections.abc import Sequence

from dunnock.engine import Noise, Scheduler
from dunnock.errors import DunnockError
from dunnock.notices import notice
from dunnock.options import Options

_MISSING = {
    "H": "has no projections of its input",
    "Q": "has no queries",
    "A": "gives only single numbers",
}


class Doses:
    def __init__(self, options: Options, scheduler: Scheduler) -> None:
        sites, angles = scheduler.perturbed.sites, options.drugs or {}
        if not sites:
            raise DunnockError(
                "drugs adds noise inside attention, and this model has none. Drop drugs, and use "
                "temperature for variety."
            )
        shape = sorted(options.drugs_shape, key=lambda point: point[0])
        self._doses = tuple(
            angles.get(kind, 0.0) * ratio_at(depth, shape, options.drugs_between)
            for kind, depth in sites
        )
        for kind, angle in angles.items():
            own = [dose for site, dose in zip(sites, self._doses, strict=True) if site.kind == kind]
            _check(kind, angle, own)

    def noise(self, seed: int, sample: int, *, epoch: int = 0) -> Noise:
        """Each position draws afresh. A new epoch does so for positions that are used again."""
        digest = hashlib.blake2b(b"%d %d %d" % (seed, sample, epoch), digest_size=8).digest()
        return Noise(int.from_bytes(digest, "little"), self._doses)


def ratio_at(depth: float, shape: Sequence[tuple[float, float]], between: str) -> float:
    """`shape` is points `(depth, ratio)`, by depth. Of two at one depth, the later holds."""
    if not shape:
        return 1.0
    reached = bisect.bisect_right(shape, depth, key=lambda point: point[0])
    start, first = shape[max(reached - 1, 0)]
    if depth <= start or reached == len(shape):
        return first
    end, second = shape[reached]
    if between == "interpolate":
        return first + (second - first) * (depth - start) / (end - start)
    return max(first, second) if between == "ceil" else min(first, second)


def _check(kind: str, angle: float, doses: list[float]) -> None:
    if not angle:
        return
    if not doses:
        raise DunnockError(
            f"This model's attention {_MISSING[kind]}, so drugs cannot turn {kind}. Drop that kind."
        )
    if max(doses) > math.pi:
        raise DunnockError(
            f"drugs_shape raises the dose of {kind} to {max(doses):.3g} radians, and the most is "
            "pi, which can reverse a vector. Lower the dose or the ratio."
        )
    if not any(doses):
        notice(
            f"drugs_shape gives every layer of this model a ratio of 0, so {kind} is not turned. "
            "Layer i of n is at depth i/n."
        )
