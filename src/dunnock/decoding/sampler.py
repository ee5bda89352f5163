"""From a row of logits to a token: penalty, bans, temperature, top-k, top-p, min-p, draw."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates, Isa, Output
from dunnock.decoding import truncation
from dunnock.errors import DunnockError
from dunnock.options import Options
from dunnock.text import Tokenizer

Logits = NDArray[np.float32]
Stage = Callable[[Candidates, Any], None]

# Beyond these a temperature makes no further difference, but could overflow.
_COLDEST, _HOTTEST = 1e-20, 1e20
_LARGEST_LOGIT = float(np.finfo(np.float32).max) / 4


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


class Pipeline:
    """What the samplers of one call share. Making it checks the options that they use."""

    def __init__(
        self,
        isa: Isa,
        options: Options,
        tokenizer: Tokenizer,
        *,
        vocabulary: int,
        bans: Sequence[int],
        bias: Mapping[int, float],
        stop_tokens: frozenset[int],
    ) -> None:
        self._isa, self._options, self._vocabulary, self._bans = isa, options, vocabulary, bans

    def sampler(self, *, seed: int, sample: int, prompt: Sequence[int]) -> "Sampler":
        return Sampler(
            self._isa,
            self._options,
            seed=seed,
            sample=sample,
            prompt=prompt,
            bans=self._bans,
            vocabulary=self._vocabulary,
        )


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
        temperature = min(max(options.temperature, _COLDEST), _HOTTEST)
        self.candidates = Candidates(isa, vocabulary, temperature)
        self._seed, self._sample, self._step = seed, sample, 0
        self._penalty = None
        if options.repetition_penalty != 1:
            self._penalty = RepetitionPenalty(options.repetition_penalty, prompt, vocabulary)
        greedy = options.temperature == 0
        top_k = 1 if greedy else min(options.top_k, vocabulary)
        stages: list[tuple[Stage, Any, object]] = [  # each with its setting, and whether it is on
            (_penalise, self._penalty, self._penalty),
            (_ban, np.array(bans, np.intp), bans),
            (Candidates.keep_best, top_k, top_k > 0),
            (
                functools.partial(truncation.top_p, isa),
                options.top_p,
                options.top_p < 1 and not greedy,
            ),
            (truncation.min_p, options.min_p, options.min_p > 0 and not greedy),
        ]
        self._stages = [(stage, setting) for stage, setting, on in stages if on]

    def choose(
        self, logits: Output | Logits, row: int, allowed: NDArray[np.int32] | None = None
    ) -> int:
        """Afterwards, `candidates` holds the tokens that the draw was among."""
        candidates = self.candidates
        if not candidates.reset(logits, row):
            raise unsound_logits()
        for stage, setting in self._stages:
            stage(candidates, setting)
        token = candidates.draw(self._seed, self._sample, self._step)
        self._step += 1
        if self._penalty is not None:
            self._penalty.observe(token)
        return token


def _penalise(candidates: Candidates, penalty: RepetitionPenalty) -> None:
    logits = candidates.logits()
    penalty.apply(logits)
    candidates.replace(logits)


def _ban(candidates: Candidates, ids: NDArray[np.intp]) -> None:
    logits = candidates.logits()
    logits[ids] = -np.inf
    if logits.max() == -np.inf:
        raise DunnockError("ban_tokens leaves no token that the model can give. Ban fewer.")
    candidates.replace(logits)
