"""The record of one step, for `explain`."""

import math

import numpy as np

from dunnock._native import Candidates
from dunnock.decoding.results import Contender, Stage, Step
from dunnock.decoding.stages.stage import Call

_USUAL_ALTERNATIVES = 5


class Trace:
    """Made before the first stage. It keeps its own rows, as the candidates are soon reused."""

    def __init__(self, call: Call, candidates: Candidates) -> None:
        self._call = call
        self._own = self._logits = candidates.row()
        count = min(call.options.logprobs or _USUAL_ALTERNATIVES, call.vocabulary)
        self._likeliest: list[int] = candidates.best(count)[0].tolist()
        favourite = self._likeliest[0]
        self._log_total = float(self._own[favourite]) - candidates.logprob(favourite)
        self._stages: list[Stage] = []
        self._survived = np.zeros(call.vocabulary, np.uint8)  # how many stages each token has
        self._least_surprise = candidates.totals()[0]

    def record(self, name: str, candidates: Candidates) -> None:
        self._logits = candidates.row()
        alive = self._logits > -np.inf
        self._survived += alive
        self._stages.append(Stage(name, int(np.count_nonzero(alive))))
        self._least_surprise = candidates.totals()[0]

    def step(self, token: int) -> Step:
        best = float(self._logits.max())
        chosen, *others = (self._contender(each, best) for each in (token, *self._likeliest))
        return Step(chosen, others, list(self._stages))

    def _contender(self, token: int, best: float) -> Contender:
        survived = self._survived[token]
        return Contender(
            token,
            self._call.text_of(token),
            float(self._own[token]) - self._log_total,
            math.exp(float(self._logits[token]) - best - self._least_surprise),
            self._stages[survived].name if survived < len(self._stages) else None,
        )
