"""How far apart two sets of logits are, and whether a module's positions read later tokens."""

import random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.module.calls import Caller, Logits

SAME = 1e-4
"""A distance that summing in another order explains."""

_SAMPLED_COLUMNS = 512
_MASKED = 100  # spreads below a row's middle: further down, only "never" is meant
_CHUNK_ROWS = 64
_CAUSALITY_LENGTH = 64
_CAUSALITY_TRIALS = 7
_STEPS = 200
# A recurrence and its parallel form add up in very different orders.
_STEP_MEDIAN, _STEP_WORST = 2e-3, 5e-2


def distances(found: Logits, expected: Logits) -> NDArray[np.float32]:
    """Each row's largest difference, in units of the expected row's spread. Never NaN."""
    if found.shape != expected.shape:  # a module may leave out the positions of its padding token
        return np.full(max(len(expected), 1), np.inf, np.float32)
    chunks = [slice(start, start + _CHUNK_ROWS) for start in range(0, len(found), _CHUNK_ROWS)]
    with np.errstate(all="ignore"):
        result = np.concatenate([_distances(found[rows], expected[rows]) for rows in chunks])
    return np.where(np.isnan(result), np.float32(np.inf), result)


def _distances(found: Logits, expected: Logits) -> NDArray[np.float32]:
    # Medians, because one token that is masked with -1e9 would make any difference look small.
    sample = expected[:, :: max(expected.shape[1] // _SAMPLED_COLUMNS, 1)]
    middle = np.median(sample, axis=1, keepdims=True)
    spread = 1.48 * np.median(np.abs(sample - middle), axis=1, keepdims=True)  # as a deviation
    spread = np.where(spread > 0, spread, 1)
    floor = middle - _MASKED * spread
    difference = np.abs(np.maximum(found, floor) - np.maximum(expected, floor))
    return np.asarray(difference.max(axis=1) / spread[:, 0], np.float32)


def random_ids(generator: random.Random, rows: int, count: int) -> list[int]:
    return generator.choices(range(rows), k=count)


class StepAgreement(NamedTuple):
    median: float
    worst: float
    length: int

    @property
    def agrees(self) -> bool:
        return self.median <= _STEP_MEDIAN and self.worst <= _STEP_WORST

    def __str__(self) -> str:
        return (
            f"over {self.length} tokens the median difference is {self.median:.1e} of the logits' "
            f"spread, and the worst {self.worst:.1e}"
        )


def step_against_forward(caller: Caller) -> StepAgreement:
    """On a text long enough for a fault of the step's to grow, or a window to show."""
    model = caller.model
    length = max(min(_STEPS, model.context or _STEPS), model.shortest)
    ids = random_ids(random.Random(4), model.rows, length)
    expected = caller.forward(ids)
    errors = distances(caller.steps(ids, len(expected))[0], expected)
    return StepAgreement(float(np.median(errors)), float(errors.max()), length)


def moved_by_later_tokens(caller: Caller, context: int) -> float:
    """How far the first half of a text's logits typically move when its second half changes.

    Changing only the last token would miss a leak through a maximum three times in four.
    """
    generator, model = random.Random(1), caller.model
    length = max(min(context, _CAUSALITY_LENGTH), model.shortest, 2)
    half, moves = length // 2, []
    for _ in range(_CAUSALITY_TRIALS):
        ids = random_ids(generator, model.rows, length)
        other = ids[:half] + random_ids(generator, model.rows, length - half)
        moves.append(distances(caller.forward(other)[:half], caller.forward(ids)[:half]).max())
    return float(np.median(moves))


def one_run_serves_all_positions(caller: Caller, context: int) -> bool:
    """Whether row i of a run is what a run on the first i + 1 ids would end with."""
    generator, model = random.Random(2), caller.model
    if not model.all_positions:
        return False
    length = max(min(context, _CAUSALITY_LENGTH), model.shortest)
    for trial in range(_CAUSALITY_TRIALS):
        ids = random_ids(generator, model.rows, length)
        cut = max(length * trial // _CAUSALITY_TRIALS, 1)
        prefix = ids[:cut] + random_ids(generator, model.rows, max(model.shortest - cut, 0))
        if distances(caller.forward(prefix)[:cut], caller.forward(ids)[:cut]).max() > SAME:
            return False
    return True
