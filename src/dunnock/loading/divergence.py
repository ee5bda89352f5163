"""How far a narrowed model's predictions are from those of its weights as stored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding.scoring import logits_of
from dunnock.decoding.speaker import Speaker
from dunnock.loading.self_sampling import Text
from dunnock.notices import Progress

_LOGITS_AT_ONCE = 1 << 15  # so that their float64 copies stay in the CPU's cache


class Divergence(NamedTuple):
    mean_kl: float  # in nats
    top1_agreement: float
    positions: int


class Comparison:
    """Two models' logits at the same positions, summed up as they come."""

    def __init__(self) -> None:
        self._total = 0.0
        self._agreements = self._positions = 0

    def add(self, exact: NDArray[np.float32], narrow: NDArray[np.float32]) -> None:
        """Each is `[positions, vocabulary]`."""
        rows = max(_LOGITS_AT_ONCE // exact.shape[1], 1)
        for start in range(0, len(exact), rows):
            self._total += row_divergence(exact[start : start + rows], narrow[start : start + rows])
        self._agreements += int((exact.argmax(axis=1) == narrow.argmax(axis=1)).sum())
        self._positions += len(exact)

    def result(self) -> Divergence:
        count = self._positions
        return Divergence(max(self._total / count, 0.0), self._agreements / count, count)


def divergence(exact: Speaker, narrow: Speaker, texts: Sequence[Text]) -> Divergence:
    comparison = Comparison()
    with Progress("Measuring the cost", len(texts)) as progress:
        for done, (ids, two_way) in enumerate(texts):
            progress.reach(done)
            # Nothing reads the predictions within a two-way prompt, which may be untrained.
            read = slice(max(two_way - 1, 0), None), slice(exact.vocabulary)
            comparison.add(*(logits_of(each, ids, two_way)[read] for each in (exact, narrow)))
    return comparison.result()


def row_divergence(exact: NDArray[np.float32], narrow: NDArray[np.float32]) -> float:
    """Of two rows of logits, or the sum over two blocks of rows."""
    p, q = _log_softmax(exact), _log_softmax(narrow)
    return float((np.exp(p) * (p - q)).sum())


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    # The floor keeps a token that is masked with -inf from giving NaN.
    shifted = np.maximum(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True), -700)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
