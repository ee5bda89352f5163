"""The texts of a beam search, which share their beginnings, and the best that have finished."""

from collections.abc import Callable
from typing import NamedTuple

from dunnock.decoding.results import Step, TokenLogprob
from dunnock.options import Options

# Under the heuristic rule every finished text is a result, so a poor one goes only past this.
_MOST_KEPT_PER_BEAM = 32


class Hypothesis:
    """A text, as its last token and the text before. Memory grows only with distinct tokens."""

    __slots__ = ("before", "last", "length", "step", "total")

    def __init__(
        self,
        before: "Hypothesis | None" = None,
        last: TokenLogprob | None = None,
        total: float = 0.0,
        step: Step | None = None,
    ) -> None:
        self.before, self.last, self.step = before, last, step
        self.total = total  # of the log-probabilities, after any bias and penalties
        self.length: int = before.length + 1 if before else 0

    def path(self) -> list["Hypothesis"]:
        """From the one of a single token up to this one."""
        nodes, node = [], self
        while node.before:
            nodes.append(node)
            node = node.before
        return nodes[::-1]


class Scored(NamedTuple):
    score: float
    hypothesis: Hypothesis
    has_stop_token: bool = False


class Finished:
    def __init__(self, options: Options, limit: int, text_of: Callable[[Scored], str]) -> None:
        self._options = options
        self._text_of = text_of
        self._limit = limit
        self._is_safe = options.beam_stop == "safe"
        self._room = options.beams * (1 if self._is_safe else _MOST_KEPT_PER_BEAM)
        # Every bound takes it that a total can only fall.
        self._may_rise = bool(
            options.processors
            or options.repetition_penalty < 1
            or min(options.frequency_penalty, options.presence_penalty) < 0
            or max((options.logit_bias or {}).values(), default=0) > 0
        )
        self._by_text: dict[str, Scored] = {}
        self._count = 0  # of all that have finished
        self.best: list[Scored] = []  # best first

    def scored(self, hypothesis: Hypothesis, *, has_stop_token: bool = False) -> Scored:
        divisor = self._divisor(hypothesis.length, has_stop_token)
        return Scored(hypothesis.total / divisor, hypothesis, has_stop_token)

    def add(self, hypothesis: Hypothesis, *, has_stop_token: bool) -> None:
        entry = self.scored(hypothesis, has_stop_token=has_stop_token)
        self._count += 1
        if len(self.best) == self._room and entry.score <= self.best[-1].score:
            return
        # Other spellings of one text must not crowd out the other texts.
        text = self._text_of(entry)
        if text not in self._by_text or entry.score > self._by_text[text].score:
            self._by_text[text] = entry
            in_order = sorted(self._by_text.items(), key=lambda each: -each[1].score)
            self._by_text = dict(in_order[: self._room])
            self.best = list(self._by_text.values())

    def outdo(self, live: Hypothesis) -> bool:
        """Whether the search may stop, if this is the best text that is still growing."""
        if (len(self.best) if self._is_safe else self._count) < self._options.beams:
            return False
        if not self._is_safe:
            return self.best[0].score > self.scored(live).score
        kindest = max(self._divisor(length, False) for length in (live.length, self._limit))
        return not self._may_rise and self.best[-1].score >= live.total / kindest

    def _divisor(self, length: int, has_stop_token: bool) -> float:
        """`length` counts a stop token."""
        is_gnmt = self._options.length_norm == "gnmt"
        size = (5 + length - has_stop_token) / 6 if is_gnmt else max(length, 1)
        return float(size**self._options.length_penalty)
