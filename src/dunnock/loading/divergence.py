"""How far a narrowed model's predictions are from those of its weights as stored."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding.scoring import logits_of
from dunnock.decoding.speaker import Speaker
from dunnock.loading.self_sampling import Text
from dunnock.notices import Progress


class Divergence(NamedTuple):
    mean_kl: float  # in nats
    top1_agreement: float
    positions: int


def divergence(exact: Speaker, narrow: Speaker, texts: Sequence[Text]) -> Divergence:
    divergences, agreements = [], []
    with Progress("Measuring the cost", len(texts)) as progress:
        for done, (ids, two_way) in enumerate(texts):
            progress.reach(done)
            # Nothing reads the predictions within a two-way prompt, which may be untrained.
            read = slice(max(two_way - 1, 0), None), slice(exact.vocabulary)
            both = (logits_of(each, ids, two_way)[read] for each in (exact, narrow))
            for own, narrowed in zip(*both, strict=True):
                divergences.append(row_divergence(own, narrowed))
                agreements.append(bool(own.argmax() == narrowed.argmax()))
    mean = max(statistics.fmean(divergences), 0.0)
    return Divergence(mean, statistics.fmean(agreements), len(agreements))


def row_divergence(exact: NDArray[np.float32], narrow: NDArray[np.float32]) -> float:
    """Of two rows of logits."""
    p, q = _log_softmax(exact), _log_softmax(narrow)
    return float((np.exp(p) * (p - q)).sum())


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    # The floor keeps a token that is masked with -inf from giving NaN.
    shifted = np.maximum(logits.astype(np.float64) - logits.max(), -700)
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
