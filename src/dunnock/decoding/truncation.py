"""Stages that narrow the candidates for the next token.

Candidates are `(ids, logits)`, best first, or `(None, logits)` for the whole vocabulary in order.
The temperature is passed along and not applied to them, which saves a pass at every token.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Isa

Logits = NDArray[np.float32]
Ids = NDArray[np.int32] | None
Candidates = tuple[Ids, Logits]

# A token that lies exactly on a boundary must not be decided by rounding.
_SLACK = 1e-6
_FIRST_GUESS = 256


def top_k(isa: Isa, k: int, temperature: float, ids: Ids, logits: Logits) -> Candidates:
    if ids is None:
        return isa.top_k(logits, min(k, len(logits)))
    return ids[:k], logits[:k]


def top_p(isa: Isa, p: float, temperature: float, ids: Ids, logits: Logits) -> Candidates:
    """Keeps the token that crosses p."""
    if ids is not None:
        weights = _weights(logits, temperature)
        return _reaching(p, weights / weights.sum(), ids, logits)
    # Sorting the whole vocabulary is rarely needed: widen until the best few hold enough.
    with np.errstate(over="ignore"):
        total = math.exp(isa.log_sum_exp((logits - logits.max()) / np.float32(temperature)))
    count = _FIRST_GUESS
    while True:
        ids, best = isa.top_k(logits, count)
        probabilities = _weights(best, temperature) / total
        if probabilities.sum() >= p or len(ids) < count:
            return _reaching(p, probabilities, ids, best)
        count *= 8


def min_p(isa: Isa, fraction: float, temperature: float, ids: Ids, logits: Logits) -> Candidates:
    bar = np.float64(logits.max()) + temperature * (math.log(fraction) - _SLACK)
    return top_k(isa, int(np.count_nonzero(logits >= bar)), temperature, ids, logits)


def _weights(best_first: Logits, temperature: float) -> NDArray[np.float64]:
    return np.asarray(np.exp((best_first - np.float64(best_first[0])) / temperature))


def _reaching(
    p: float, probabilities: NDArray[np.float64], ids: NDArray[np.int32], logits: Logits
) -> Candidates:
    count = int(probabilities.cumsum().searchsorted(p - _SLACK)) + 1
    return ids[:count], logits[:count]
