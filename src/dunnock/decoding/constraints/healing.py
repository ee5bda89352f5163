"""Token healing: the model spells the prompt's last token again, and may run on past its end."""

import copy
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Self

from dunnock.decoding.constraints.constraint import Constraint
from dunnock.decoding.constraints.lexicon import Lexicon, holds
from dunnock.engine import Allowed

if TYPE_CHECKING:
    from dunnock.decoding.constraints.matching import Matching


class Healing(Constraint):
    def __init__(
        self,
        prompt: Sequence[int],
        owed: bytes,
        inner: "Matching | None",
        lexicon: Lexicon,
        avoided: Collection[int],
    ) -> None:
        self._tokens = prompt
        self._owed = owed
        self._inner = inner  # it sees only what comes after those bytes
        self._lexicon = lexicon
        self._usable = lexicon.spelled if inner is None else inner.text_tokens
        self._usable = self._usable & ~lexicon.mask(
            n for n in avoided if n < len(lexicon.spellings)
        )
        self._mask = self._owed_mask()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._inner = self._inner and self._inner.copy()
        return twin

    @property
    def is_complete(self) -> bool:
        return not self._owed and (self._inner is None or self._inner.is_complete)

    @property
    def is_finished(self) -> bool:
        return not self._owed and self._inner is not None and self._inner.is_finished

    def allowed(self) -> Allowed | None:
        if self._owed:
            return self._mask
        return self._inner.allowed() if self._inner else None

    def forced(self) -> list[int]:
        return self._inner.forced() if self._inner and not self._owed else []

    def advance(self, token: int) -> None:
        if not self._owed:
            if self._inner:
                self._inner.advance(token)
            return
        spelling, owed = self._lexicon.spellings[token], self._owed
        self._tokens, self._owed = [*self._tokens, token], owed[len(spelling) :]
        if self._owed:
            self._mask = self._owed_mask()
        elif self._inner:
            self._inner.write(spelling[len(owed) :], self._tokens)

    def _owed_mask(self) -> Allowed:
        lexicon, owed = self._lexicon, self._owed
        tokens = list(lexicon.beginning_with(owed))
        if self._inner:
            tokens = self._inner.fitting(tokens, len(owed))
        if lexicon.is_fixed:
            # A shorter token will do only if the rest can be spelled too.
            ends = [len(owed)]
            for start in reversed(range(1, len(owed))):
                if any(holds(self._usable, n) for e in ends for n in self._ids(owed[start:e])):
                    ends.append(start)
            tokens += [token for end in ends for token in self._ids(owed[:end])]
        return lexicon.mask(tokens) & self._usable

    def _ids(self, text: bytes) -> list[int]:
        return self._lexicon.ids.get(text, [])
