"""Measuring in turns with a peer, as a shared machine's speed changes from minute to minute."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

Measure = Callable[[], float]  # tokens a second


@dataclass
class Contest:
    work: str
    peer: str
    ours: Measure
    theirs: list[Measure]  # in each of its configurations; the one with the best median counts


def hold(contests: list[Contest], rounds: int) -> None:
    """Prints a table. Its ratio is the median of each round's own."""
    speeds = [[[] for _ in range(1 + len(contest.theirs))] for contest in contests]
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr, flush=True)
        for contest, (ours, *theirs) in zip(contests, speeds, strict=True):
            turns = list(zip(contest.theirs, theirs, strict=True))
            turns.insert(len(turns) // 2, (contest.ours, ours))
            for measure, results in turns[:: -1 if number % 2 else 1]:
                results.append(measure())
    print("| Work | Dunnock, tokens/s | Peer | Its tokens/s | Ratio | Range of ratios |")
    print("|---|---|---|---|---|---|")
    for contest, (ours, *theirs) in zip(contests, speeds, strict=True):
        best = max(theirs, key=statistics.median)
        ratios = [mine / other for mine, other in zip(ours, best, strict=True)]
        print(
            f"| {contest.work} | {statistics.median(ours):,.0f} | {contest.peer} "
            f"| {statistics.median(best):,.0f} | {statistics.median(ratios):.2f}x "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def sampled(logits: torch.Tensor) -> int:
    """As a PyTorch script draws, at Dunnock's default temperature and top-k."""
    best, candidates = logits.topk(50)
    return int(candidates[torch.multinomial((best / 0.8).softmax(-1), 1)])


def dunnock_run(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "dunnock", "run", "--quiet", *map(str, arguments)]


def peak_megabytes(*arguments: object) -> float:
    """Of a whole `dunnock run`. A small process starts it, as a child inherits the peak."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, *dunnock_run(*arguments)]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6
