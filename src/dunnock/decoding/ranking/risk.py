"""Minimum Bayes risk: the best text is the one that most agrees with all of them."""

import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dunnock.decoding.user_functions import called, name_of
from dunnock.errors import DunnockError, shown

_PAIRS_AT_ONCE = 1 << 18  # bounds memory, and the wait for Ctrl-C
# fastchrf's threads do not survive a fork, and a child would wait for them for ever. It does the
# smallest piece of work in the caller's thread.
_PROCESS_WITH_THREADS = os.getpid()


def expected_utilities(texts: Sequence[str], utility: str | Callable[..., Any]) -> list[float]:
    """Each text's mean utility, with every text as a reference, itself included.

    A repeated text is scored once, and weighs as often as it occurs.
    """
    counts = Counter(texts)
    distinct = list(counts)
    if utility == "exact":
        means = [count / len(texts) for count in counts.values()]
    elif utility == "chrf-aggregate":
        import fastchrf

        groups = [distinct] if os.getpid() == _PROCESS_WITH_THREADS else [[t] for t in distinct]
        means = [m for each in groups for m in fastchrf.aggregate_chrf([each], [list(texts)])[0]]
    else:
        rows = _users_rows(distinct, utility) if callable(utility) else _chrf_rows(distinct)
        # An exact sum does not depend on its order, so true ties stay ties.
        means = [math.fsum(map(operator.mul, row, counts.values())) / len(texts) for row in rows]
    mean_of = dict(zip(distinct, means, strict=True))
    return [mean_of[text] for text in texts]


def _chrf_rows(texts: list[str]) -> Iterator[list[float]]:
    import fastchrf

    if os.getpid() != _PROCESS_WITH_THREADS:
        for text in texts:
            yield [fastchrf.pairwise_chrf([[text]], [[other]])[0][0][0] for other in texts]
        return
    rows = max(_PAIRS_AT_ONCE // len(texts), 1)
    for start in range(0, len(texts), rows):
        yield from fastchrf.pairwise_chrf([texts[start : start + rows]], [texts])[0]


def _users_rows(texts: list[str], utility: Callable[..., Any]) -> Iterator[list[float]]:
    for hypothesis in texts:
        yield [_users_utility(utility, hypothesis, reference) for reference in texts]


def _users_utility(utility: Callable[..., Any], hypothesis: str, reference: str) -> float:
    value = called("utility", utility, hypothesis, reference)
    try:
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is a tensor's
        pass
    raise DunnockError(
        f"In utility, {name_of(utility)} returned {shown(value)} for {shown(hypothesis, 30)} and "
        f"{shown(reference, 30)}. It must return one finite number, higher for closer texts."
    )
