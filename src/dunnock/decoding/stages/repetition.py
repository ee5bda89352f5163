"""Stages that discourage what the text has already said."""

import collections
import copy
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates, Repeats
from dunnock.decoding.stages.stage import Call, Stateful, Turn

_LONGEST_TEXT = 2**30
_HEAVIEST = 1e200  # past any logit, yet finite when multiplied by any count


class _Tally:
    """How often each token occurs among the latest `window`, or among all if that is 0."""

    def __init__(self, tokens: Sequence[int], window: int) -> None:
        seen = tokens[-window:]
        counts = collections.Counter(seen)
        self._window = window
        self._latest = collections.deque(seen if window else ())
        self._slots = {token: slot for slot, token in enumerate(counts)}
        self.tokens: NDArray[np.int32] = np.fromiter(counts, np.int32)
        self.counts: NDArray[np.float64] = np.fromiter(counts.values(), np.float64)

    def add(self, token: int) -> None:
        if (slot := self._slots.get(token)) is not None:
            self.counts[slot] += 1
        else:
            self._slots[token] = len(self._slots)
            self.tokens = np.concatenate((self.tokens, (token,)), dtype=np.int32)
            self.counts = np.concatenate((self.counts, (1,)))
        if self._window:
            self._latest.append(token)
            if len(self._latest) > self._window:
                self._forget(self._latest.popleft())

    def _forget(self, token: int) -> None:
        slot = self._slots[token]
        self.counts[slot] -= 1
        if not self.counts[slot]:  # the last one takes its place
            self.tokens[slot], self.counts[slot] = self.tokens[-1], self.counts[-1]
            self._slots[int(self.tokens[slot])] = slot
            del self._slots[token]
            self.tokens, self.counts = self.tokens[:-1], self.counts[:-1]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._latest, twin._slots = self._latest.copy(), self._slots.copy()
        twin.tokens, twin.counts = self.tokens.copy(), self.counts.copy()
        return twin


class Penalties(Stateful):
    """The repetition penalty sees the prompt too; frequency and presence see only the output."""

    def __init__(self, call: Call, prompt: Sequence[int]) -> None:
        options, window = call.options, call.options.penalty_window
        counts_output = options.frequency_penalty or options.presence_penalty
        self._text = _Tally(prompt, window) if options.repetition_penalty != 1 else None
        self._output = _Tally((), window) if counts_output else None

    def __call__(self, candidates: Candidates, turn: Turn) -> None:
        options = turn.options
        if self._text:
            penalty = options.repetition_penalty
            candidates.scale(self._text.tokens, 1 / penalty, penalty)
        if self._output:
            each = min(max(options.frequency_penalty, -_HEAVIEST), _HEAVIEST)
            amounts = self._output.counts * -each - options.presence_penalty
            candidates.add(self._output.tokens, amounts)

    def observe(self, token: int) -> None:
        for tally in (self._text, self._output):
            if tally:
                tally.add(token)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._text = self._text and self._text.copy()
        twin._output = self._output and self._output.copy()
        return twin


class NoRepeatNgram(Stateful):
    """Stands aside for a step at which it would leave no token."""

    def __init__(self, call: Call, prompt: Sequence[int]) -> None:
        self._repeats = Repeats(np.array(prompt, np.int32), _LONGEST_TEXT)

    def __call__(self, candidates: Candidates, turn: Turn) -> None:
        banned, _ = self._repeats.followers(min(turn.options.no_repeat_ngram - 1, _LONGEST_TEXT))
        candidates.remove(banned)

    def observe(self, token: int) -> None:
        self._repeats.append(token)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._repeats = self._repeats.copy()
        return twin


class Dry(Stateful):
    """Penalises a token that would extend a repeat, the more the longer that repeat is."""

    def __init__(self, call: Call, prompt: Sequence[int]) -> None:
        # Only tokens that occur are ever spelt out: a whole vocabulary would take too long.
        @functools.cache
        def is_breaker(token: int) -> bool:
            text = call.text_of(token)
            return any(breaker in text for breaker in call.options.dry_breakers)

        window = min(call.options.dry_window or _LONGEST_TEXT, _LONGEST_TEXT)
        self._repeats = Repeats(np.array(prompt, np.int32), window)
        self._is_breaker = is_breaker
        self._since_breaker = next(
            (n for n, token in enumerate(reversed(prompt)) if is_breaker(token)), len(prompt)
        )

    def __call__(self, candidates: Candidates, turn: Turn) -> None:
        options, allowed = turn.options, turn.options.dry_allowed_length
        if self._since_breaker < allowed:
            return
        tokens, lengths = self._repeats.followers(allowed)
        if len(tokens):
            ordinary = ~np.fromiter(map(self._is_breaker, tokens.tolist()), bool)
            excess = np.minimum(lengths[ordinary], self._since_breaker) - allowed
            logs = math.log(options.dry) + math.log(options.dry_base) * excess
            candidates.add(tokens[ordinary], -np.exp(np.minimum(logs, math.log(_HEAVIEST))))

    def observe(self, token: int) -> None:
        self._repeats.append(token)
        self._since_breaker = 0 if self._is_breaker(token) else self._since_breaker + 1

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._repeats = self._repeats.copy()
        return twin
