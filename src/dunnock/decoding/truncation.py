"""Stages that narrow the candidates for the next token. Top-k is `Candidates.keep_best`."""

import math

import numpy as np

from dunnock._native import Candidates, Isa

# A token that lies exactly on a boundary must not be decided by rounding.
_SLACK = 1e-6


def top_p(isa: Isa, candidates: Candidates, p: float) -> None:
    """Keeps the token that crosses p."""
    logits = candidates.logits()
    best = logits.max()
    with np.errstate(over="ignore"):
        scaled = (logits - best) / np.float32(candidates.temperature)
    log_total = isa.log_sum_exp(scaled)
    # Tokens that are less likely than this hold under 1 - p between them, so need no sorting.
    floor = min(math.log((1 - p) / len(logits)) + log_total, 0)
    candidates.keep_best(int(np.count_nonzero(scaled >= floor)))
    kept = (candidates.logits() - np.float64(best)) / candidates.temperature
    mass = np.exp(kept - log_total).cumsum()
    candidates.keep_best(int(mass.searchsorted(p - _SLACK)) + 1)


def min_p(candidates: Candidates, fraction: float) -> None:
    logits = candidates.logits()
    bar = np.float64(logits.max()) + candidates.temperature * (math.log(fraction) - _SLACK)
    candidates.keep_best(int(np.count_nonzero(logits >= bar)))
