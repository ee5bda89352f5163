"""Stages that move logits, and need no memory of the text."""

import math

from dunnock._native import Candidates
from dunnock.decoding.stages.stage import Turn

# Beyond these a temperature makes no further difference, but could overflow.
_COLDEST, _HOTTEST = 1e-20, 1e20


def usable(temperature: float) -> float:
    return min(max(temperature, _COLDEST), _HOTTEST)


def logit_bias(candidates: Candidates, turn: Turn) -> None:
    candidates.add(turn.call.biased, turn.call.biases)


def temperature(candidates: Candidates, turn: Turn) -> None:
    options = turn.options
    if options.dynatemp is None:
        candidates.divide(usable(options.temperature))
    elif (alive := len(candidates)) > 1:
        (low, high), (_, entropy) = options.dynatemp, candidates.totals()
        share = min(entropy / math.log(alive), 1)
        if heat := low + (high - low) * share**options.dynatemp_exponent:
            candidates.divide(usable(heat))
        else:
            candidates.keep_best(1)


def muse(candidates: Candidates, turn: Turn) -> None:
    """Lowers a negative logit too, which multiplying by the factor would raise."""
    options = turn.options
    progress = min(turn.step / options.muse_ramp, 1) if options.muse_ramp else 1
    factor = options.muse_start + (options.muse - options.muse_start) * progress
    favourites, _ = candidates.best(min(options.muse_top, turn.call.vocabulary))
    candidates.scale(favourites, factor, 2 - factor)


def smoothing(candidates: Candidates, turn: Turn) -> None:
    half, curve = turn.options.smoothing / 2, turn.options.smoothing_curve
    candidates.bend(half * (3 - curve), half * (curve - 1))
