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
            for rows in zip(*both, strict=True):
                p, q = map(_log_softmax, rows)
                divergences.append(float((np.exp(p) * (p - q)).sum()))
                agreements.append(bool(p.argmax() == q.argmax()))
    mean = max(statistics.fmean(divergences), 0.0)
    return Divergence(mean, statistics.fmean(agreements), len(agreements))


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    # The floor keeps a token that is masked with -inf from giving NaN.
    shifted = np.maximum(logits.astype(np.float64) - logits.max(), -700)
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
