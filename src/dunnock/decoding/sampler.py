"""From a row of logits to a token: the hard masks, the stages in their order, and the draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates, Isa, Output
from dunnock.decoding.results import Step
from dunnock.decoding.stages import shaping, truncation
from dunnock.decoding.stages.stage import Call, Function, NothingLeftError, Stateful, Turn
from dunnock.decoding.stages.table import STAGES, stages_in_force
from dunnock.decoding.stages.trace import Trace
from dunnock.engine import Allowed
from dunnock.errors import DunnockError
from dunnock.options import Options
from dunnock.text import Tokenizer

Logits = NDArray[np.float32]
_Named = list[tuple[str, Function]]

_NOTHING_LEFT = {
    "bans": "ban_tokens leaves no token that the model can give, counting those with a logit_bias "
    "of -inf. Ban fewer.",
    "constraint": "Every token that the constraint allows here is banned, or is one that the model "
    "never gives. Ban fewer tokens, or loosen the constraint.",
}


class UnsoundError(DunnockError):
    """Logits that are NaN or infinite."""


def unsound_logits() -> UnsoundError:
    return UnsoundError(
        "The model gave NaN or infinite logits. Its weights are damaged or its training diverged: "
        "try an earlier checkpoint."
    )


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
        # A bias of -inf is a ban, so no order can put it after a truncation that it would empty.
        finite = {token: amount for token, amount in bias.items() if amount > -math.inf}
        self.banned = [*bans, *(token for token in bias if token not in finite)]
        self.unbanned = _all_but(self.banned, vocabulary)
        biased, biases = np.fromiter(finite, np.int32), np.fromiter(finite.values(), np.float64)
        self.isa = isa
        self.call = Call(options, tokenizer, vocabulary, stop_tokens, biased, biases)
        self.stages = stages_in_force(options, has_bias=bool(finite))

    def sampler(self, *, seed: int, sample: int, prompt: Sequence[int]) -> "Sampler":
        return Sampler(self, seed, sample, prompt)


def _all_but(tokens: Sequence[int], vocabulary: int) -> Allowed | None:
    if not tokens:
        return None
    flags = np.arange(-(-vocabulary // 32) * 32) < vocabulary
    flags[[token for token in tokens if token < vocabulary]] = False
    return np.packbits(flags, bitorder="little").view("<i4")


class Sampler:
    """The choices of one sample. Its noise depends on the seed, the sample and the step alone."""

    def __init__(self, pipeline: Pipeline, seed: int, sample: int, prompt: Sequence[int]) -> None:
        call, options = pipeline.call, pipeline.call.options
        self._pipeline = pipeline
        self._unbanned, self._explains = pipeline.unbanned, options.explain
        self._trace: Trace | None = None
        stages: _Named = []
        for name in pipeline.stages:
            stage = STAGES[name].stage
            stages.append((name, stage(call, prompt) if isinstance(stage, type) else stage))
        if options.temperature == 0:
            stages.append(("greedy", truncation.greedy))
        # A fixed temperature that comes first, as it usually does, needs no call at each step.
        self._temperature = 1.0
        if pipeline.stages[:1] == ["temperature"] and not (options.dynatemp or options.explain):
            self._temperature = shaping.usable(options.temperature)
            del stages[0]
        self.candidates = self._new_candidates()
        self._begin(Turn(call, options, seed, sample), stages)

    def _new_candidates(self) -> Candidates:
        return Candidates(self._pipeline.isa, self._pipeline.call.vocabulary, self._temperature)

    def _begin(self, turn: Turn, stages: _Named) -> None:
        self._turn, self._stages = turn, stages
        self._stateful = [stage for _, stage in stages if isinstance(stage, Stateful)]

    def choose(self, logits: Output | Logits, row: int, allowed: Allowed | None = None) -> int:
        """Afterwards, `candidates` holds the tokens that the draw was among."""
        try:
            self._run(self._stages, logits, row, allowed)
        except NothingLeftError as error:
            raise DunnockError(str(error)) from None
        turn = self._turn
        token = self.candidates.draw(turn.seed, turn.sample, turn.step)
        self.observe(token)
        return token

    def extensions(
        self, logits: Output | Logits, row: int, allowed: Allowed | None, count: int
    ) -> list[tuple[int, float]]:
        """For beams: the best tokens, each with its changed logit less the model's log total."""
        stages = [s for s in self._stages if s[0] in STAGES and not STAGES[s[0]].needs_draw]
        try:
            self._run(stages, logits, row, allowed)
        except NothingLeftError:
            return []
        candidates = self.candidates
        candidates.keep_best(min(count, self._turn.call.vocabulary))
        return [(token, candidates.score(token)) for token in candidates.ids().tolist()]

    def observe(self, token: int) -> None:
        self._turn.step += 1
        for stage in self._stateful:
            stage.observe(token)

    def copy(self) -> Self:
        twin = self._with(self._stages)
        twin.candidates = self._new_candidates()
        return twin

    def scout(self) -> Self:
        """A copy to guess ahead with. It borrows `candidates`, so use it only between choices.

        It runs no user's processor, which may keep state, and must see only the real text.
        """
        twin = self._with([each for each in self._stages if each[0] != "processors"])
        twin._explains = False
        return twin

    def _with(self, stages: _Named) -> Self:
        twin = object.__new__(type(self))  # once for each draft, and `copy.copy` is far slower
        twin.__dict__.update(self.__dict__)
        stages = [(n, s.copy() if isinstance(s, Stateful) else s) for n, s in stages]
        turn = self._turn
        twin._begin(Turn(turn.call, turn.options, turn.seed, turn.sample, turn.step), stages)
        return twin

    def explained(self, token: int) -> Step:
        """How this token fared in the latest row."""
        assert self._trace, "only a step under the explain option leaves a trace"
        return self._trace.step(token)

    def _run(
        self, stages: _Named, logits: Output | Logits, row: int, allowed: Allowed | None
    ) -> None:
        candidates, turn = self.candidates, self._turn
        if not candidates.reset(logits, row):
            raise unsound_logits()
        trace = self._trace = Trace(turn.call, candidates) if self._explains else None
        if self._unbanned is not None:
            self._mask("bans", self._unbanned)
        if allowed is not None:
            self._mask("constraint", allowed)
        for name, stage in stages:
            stage(candidates, turn)
            if trace:
                trace.record(name, candidates)

    def _mask(self, name: str, allowed: Allowed) -> None:
        if not self.candidates.restrict(allowed):
            raise NothingLeftError(_NOTHING_LEFT[name])
        if self._trace:
            self._trace.record(name, self.candidates)
