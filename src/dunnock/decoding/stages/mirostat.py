"""Mirostat: a truncation that tightens or loosens to hold the surprise of the text steady."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from dunnock._native import Candidates
from dunnock.decoding.stages.stage import Call, Stateful, Turn

_LN2 = math.log(2)
_FITTED = 100  # the best tokens, to which version 1 fits Zipf's law
_RANK_STEPS = np.diff(np.log(np.arange(1, _FITTED + 1)))
_FARTHEST = 1e100  # keeps mu finite under any settings


class Mirostat(Stateful):
    def __init__(self, call: Call, prompt: Sequence[int]) -> None:
        self._tau, self._eta = call.options.mirostat_tau, call.options.mirostat_eta
        self.mu = min(2 * self._tau, _FARTHEST)  # the most surprise allowed, in bits
        self._drawn_from: Candidates | None = None

    def __call__(self, candidates: Candidates, turn: Turn) -> None:
        # A forced token surprises nobody. Learning from it would raise mu without end.
        if (alive := len(candidates)) == 1:
            return
        self._drawn_from = candidates
        if turn.options.mirostat == 1:
            candidates.keep_count(self._zipf_count(candidates, alive, turn.call.vocabulary))
        elif (widest := self.mu * _LN2 - candidates.totals()[0]) >= 0:
            candidates.keep_within(widest)
        else:
            candidates.keep_best(1)

    def _zipf_count(self, candidates: Candidates, alive: int, vocabulary: int) -> int:
        _, gaps = candidates.best(_FITTED)
        steps = _RANK_STEPS[: len(gaps) - 1]
        exponent = float(steps @ (gaps[1:] - gaps[:-1]) / (steps @ steps))
        if exponent == 0:
            return alive
        excess, log_size = exponent - 1, math.log(vocabulary)
        ratio = excess / -math.expm1(-excess * log_size) if excess else 1 / log_size
        log_count = (math.log(ratio) + self.mu * _LN2) / exponent
        return alive if log_count >= math.log(alive) else max(int(math.exp(log_count)), 1)

    def observe(self, token: int) -> None:
        """Surprise is measured among the tokens that were kept, as llama.cpp does."""
        if (candidates := self._drawn_from) is not None:
            surprise = (candidates.totals()[0] + candidates.gap(token)) / _LN2
            self.mu = min(max(self.mu - self._eta * (surprise - self._tau), -_FARTHEST), _FARTHEST)
            self._drawn_from = None

    def copy(self) -> Self:
        return copy.copy(self)
