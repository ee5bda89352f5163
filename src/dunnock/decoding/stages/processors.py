"""Users' own functions of (ids, logits), as a stage."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates
from dunnock.decoding.stages.stage import Call, NothingLeftError, Stateful, Turn
from dunnock.decoding.user_functions import called, name_of
from dunnock.errors import DunnockError, shown


class Processors(Stateful):
    """A token that was removed stays so, whatever is returned for it, so no mask can be undone."""

    def __init__(self, call: Call, prompt: Sequence[int]) -> None:
        self._ids: NDArray[np.int64] = np.array(prompt, np.int64)  # grows by doubling
        self._length = len(prompt)

    def __call__(self, candidates: Candidates, turn: Turn) -> None:
        ids = self._ids[: self._length]
        ids.flags.writeable = False
        for function in turn.options.processors:
            result = called("processors", function, ids, candidates.row())
            logits = _as_row(function, result, turn.call.vocabulary)
            if (best := candidates.replace(logits)) == -np.inf:
                raise NothingLeftError(
                    f"In processors, {name_of(function)} removed every token that was allowed. "
                    "Leave at least one of their logits finite."
                )
            if not best < np.inf:
                token = np.argmin(candidates.row() < np.inf)
                raise DunnockError(
                    f"In processors, {name_of(function)} returned {logits[token]} for token "
                    f"{token}. Logits must be finite in float32, or -inf to remove a token."
                )

    def observe(self, token: int) -> None:
        if self._length == len(self._ids):
            self._ids = np.resize(self._ids, 2 * self._length + 1)
        self._ids[self._length] = token
        self._length += 1

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._ids = self._ids.copy()
        return twin


def _as_row(function: Callable[..., Any], result: object, size: int) -> NDArray[np.float32]:
    try:
        array = np.asarray(result)
    except (ValueError, TypeError, RuntimeError) as error:
        found = f"a {type(result).__name__} that NumPy cannot read ({error})"
    else:
        if array.shape == (size,) and array.dtype.kind in "fiu":
            with np.errstate(over="ignore"):
                return np.ascontiguousarray(array, np.float32)
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else shown(result)
    raise DunnockError(
        f"In processors, {name_of(function)} returned {found}. "
        f"Return the new logits: {size} numbers, in one row."
    )
