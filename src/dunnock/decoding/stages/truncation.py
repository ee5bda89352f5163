"""Stages that narrow the candidates. A token's gap is how far its logit lies below the best."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates, coin
from dunnock.decoding.stages.stage import Turn

# A token that lies exactly on a boundary must not be decided by rounding.
_SLACK = 1e-6
_NO_CURVATURE = 1e-6  # llama.cpp's limit, under which tail-free weighs every rank the same


def greedy(candidates: Candidates, turn: Turn) -> None:
    candidates.keep_best(1)


def top_k(candidates: Candidates, turn: Turn) -> None:
    candidates.keep_count(min(turn.options.top_k, turn.call.vocabulary))


def top_p(candidates: Candidates, turn: Turn) -> None:
    """Keeps the token that crosses p."""
    candidates.keep_mass(turn.options.top_p - _SLACK)


def min_p(candidates: Candidates, turn: Turn) -> None:
    candidates.keep_within(_SLACK - math.log(turn.options.min_p))


def typical_p(candidates: Candidates, turn: Turn) -> None:
    candidates.keep_typical(turn.options.typical_p - _SLACK)


def top_n_sigma(candidates: Candidates, turn: Turn) -> None:
    candidates.keep_within(turn.options.top_n_sigma * candidates.deviation() * (1 + _SLACK))


def epsilon_cutoff(candidates: Candidates, turn: Turn) -> None:
    least_surprise, _ = candidates.totals()
    candidates.keep_within(_SLACK - math.log(turn.options.epsilon_cutoff) - least_surprise)


def eta_cutoff(candidates: Candidates, turn: Turn) -> None:
    least_surprise, entropy = candidates.totals()
    surprise = -math.log(turn.options.eta_cutoff)
    candidates.keep_within(_SLACK + max(surprise, surprise / 2 + entropy) - least_surprise)


def xtc(candidates: Candidates, turn: Turn) -> None:
    """Leaves a step alone if a stop token would go, so that the text can still end."""
    if coin(turn.seed, turn.sample, turn.step) >= turn.options.xtc:
        return
    threshold, (least_surprise, _) = turn.options.xtc_threshold, candidates.totals()
    widest = _SLACK - math.log(threshold) - least_surprise if threshold else math.inf
    if (top_choices := candidates.count_within(widest)) > 1:
        removed, _ = candidates.best(top_choices - 1)
        if turn.call.stop_tokens.isdisjoint(removed.tolist()):
            candidates.remove(removed)


def tail_free(candidates: Candidates, turn: Turn) -> None:
    """Sorts only as many tokens as it takes to be sure of the cut."""
    if (alive := len(candidates)) <= 3:
        return
    share, (least_surprise, _) = turn.options.tail_free + _SLACK, candidates.totals()
    for gaps in _ever_more_gaps(candidates, alive):
        if (kept := _before_the_tail(np.exp(-least_surprise - gaps), alive, share)) is not None:
            candidates.keep_count(min(max(kept, 1), alive - 3))
            return


def _ever_more_gaps(candidates: Candidates, alive: int) -> Iterator[NDArray[np.float64]]:
    """The smallest few in order, then more, and at last all."""
    yield candidates.best(128)[1]
    gaps = candidates.gaps()
    for count in (2048, 12288):
        if count < alive:
            yield np.sort(np.partition(gaps, count)[:count]).astype(np.float64)
    yield np.sort(gaps)[:alive].astype(np.float64)


def _before_the_tail(head: NDArray[np.float64], alive: int, share: float) -> int | None:
    """From the best probabilities, how many ranks hold `share` of all the curvature, if sure."""
    steps = head[:-1] - head[1:]
    sums = np.abs(steps[:-1] - steps[1:]).cumsum()
    # Each later step counts at most twice, and together they are at most the last probability.
    most = sums[-1] + (steps[-1] + 2 * head[-1] if len(head) < alive else 0)
    if most <= _NO_CURVATURE:
        return int(share * (alive - 2))
    fewest, ranks = sums.searchsorted((share * sums[-1], share * most), "right").tolist()
    is_sure = len(head) == alive or (sums[-1] > _NO_CURVATURE and fewest == ranks < len(sums))
    return int(ranks) if is_sure else None
