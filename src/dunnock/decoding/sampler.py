"""From a row of logits to a token: bans, penalty, temperature, top-k, top-p, min-p, draw."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from dunnock._native import Isa
from dunnock.decoding import truncation
from dunnock.decoding.truncation import Ids, Logits
from dunnock.errors import DunnockError
from dunnock.options import Options

# Beyond these a temperature makes no further difference, but could overflow.
_COLDEST, _HOTTEST = 1e-20, 1e20
_LARGEST_LOGIT = float(np.finfo(np.float32).max) / 4


def log_total(isa: Isa, logits: Logits) -> float:
    """What turns logits into log-probabilities. It is also the check that they are sound."""
    total = isa.log_sum_exp(logits)
    if not math.isfinite(total):
        raise unsound_logits()
    return total


def unsound_logits() -> DunnockError:
    return DunnockError(
        "The model gave NaN or infinite logits. Its weights are damaged or its training diverged: "
        "try an earlier checkpoint."
    )


class RepetitionPenalty:
    """Once per distinct token of the prompt and the output, on the raw logits."""

    def __init__(self, penalty: float, prompt: Sequence[int], vocabulary: int) -> None:
        self._penalty = penalty
        self._seen = {token for token in prompt if token < vocabulary}
        self._ids = np.fromiter(self._seen, np.intp)

    def observe(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self._ids = np.append(self._ids, token)

    def apply(self, logits: Logits) -> None:
        seen = logits[self._ids].astype(np.float64)
        with np.errstate(over="ignore"):
            changed = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        bounded = changed.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        logits[self._ids] = np.where(seen == -np.inf, seen, bounded)


class Sampler:
    """The choices of one sample. Its noise depends on the seed, the sample and the step alone."""

    def __init__(
        self,
        isa: Isa,
        options: Options,
        *,
        seed: int,
        sample: int,
        prompt: Sequence[int],
        bans: Sequence[int],
        vocabulary: int,
    ) -> None:
        self._draw = isa.draw
        self._seed, self._sample, self._step = seed, sample, 0
        self._bans = np.array(bans, np.intp) if bans else None
        self._penalty = None
        if options.repetition_penalty != 1:
            self._penalty = RepetitionPenalty(options.repetition_penalty, prompt, vocabulary)
        self._temperature = min(max(options.temperature, _COLDEST), _HOTTEST)
        stages = [
            (truncation.top_k, options.top_k, options.top_k > 0),
            (truncation.top_p, options.top_p, options.top_p < 1),
            (truncation.min_p, options.min_p, options.min_p > 0),
        ]
        if options.temperature == 0:
            stages = [(truncation.top_k, 1, True)]
        self._stages = [
            functools.partial(stage, isa, setting, self._temperature)  # type: ignore[arg-type]
            for stage, setting, on in stages
            if on
        ]

    def choose(self, logits: Logits) -> int:
        """`logits` are finite or -inf, and are left as they are."""
        if self._bans is not None or self._penalty:
            logits = self._adjusted(logits)
        ids: Ids = None
        for stage in self._stages:
            ids, logits = stage(ids, logits)
        token = self._draw(ids, logits, self._temperature, self._seed, self._sample, self._step)
        self._step += 1
        if self._penalty:
            self._penalty.observe(token)
        return token

    def _adjusted(self, logits: Logits) -> Logits:
        logits = logits.copy()
        if self._penalty:
            self._penalty.apply(logits)
        if self._bans is not None:
            logits[self._bans] = -np.inf
            if logits.max() == -np.inf:
                raise DunnockError("ban_tokens leaves no token that the model can give. Ban fewer.")
        return logits
