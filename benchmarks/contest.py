"""Measuring in turns with peers, as a shared machine's speed changes from minute to minute."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from results import SPEED, Comparison, Figure

Measure = Callable[[], float]

# A peer's setting is given up once it has trailed the best by this factor in each of these rounds.
_CLEAR_LOSS, _TRIAL_ROUNDS = 1.15, 2


@dataclass(frozen=True)
class Rival:
    name: str
    settings: dict[str, Measure]  # the one with the best median counts
    target: float | None = None  # for the ratio of our figure to its
    most_rounds: int | None = None  # for one that is too slow to run in all


@dataclass(frozen=True)
class Contest:
    work: str
    ours: Measure
    rivals: list[Rival]
    unit: str = SPEED


Row = Iterator[Contest | Figure]  # each contest is held before the next is asked for


def hold(contest: Contest, rounds: int) -> list[Comparison]:
    if not contest.rivals:  # all were left out of the run
        return []
    ours: list[float] = []
    theirs = [{name: [] for name in rival.settings} for rival in contest.rivals]
    for number in range(rounds):
        turns = []
        for rival, found in zip(contest.rivals, theirs, strict=True):
            if number == _TRIAL_ROUNDS:
                for name in _clear_losers(found, contest.unit):
                    del found[name]
            if rival.most_rounds is None or number < rival.most_rounds:
                turns += [(rival.settings[name], figures) for name, figures in found.items()]
        # Ours runs amid the first rival's settings, and the order alternates to cancel drift.
        turns.insert(len(theirs[0]) // 2, (contest.ours, ours))
        for measure, figures in turns[:: -1 if number % 2 else 1]:
            figures.append(measure())
    comparisons = []
    for rival, found in zip(contest.rivals, theirs, strict=True):
        best = _best(found, contest.unit)
        comparisons.append(
            Comparison(
                contest.work, contest.unit, ours, rival.name, best, found[best], rival.target
            )
        )
    return comparisons


def _merit(figure: float, unit: str) -> float:
    return figure if unit == SPEED else 1 / figure


def _best(found: dict[str, list[float]], unit: str) -> str:
    return max(found, key=lambda name: _merit(statistics.median(found[name]), unit))


def _clear_losers(found: dict[str, list[float]], unit: str) -> list[str]:
    leader = found[_best(found, unit)]
    return [
        name
        for name, figures in found.items()
        if all(
            _merit(ahead, unit) > _CLEAR_LOSS * _merit(behind, unit)
            for ahead, behind in zip(leader, figures, strict=True)
        )
    ]
