"""What decoding asks of a constraint."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from dunnock.decoding.constraints.lexicon import holds
from dunnock.engine import Allowed, Masks
from dunnock.errors import DunnockError


class Constraint(ABC):
    def after(self, prompt: Sequence[int]) -> Self:
        """A copy for the text that follows this prompt, on which a leading space may depend."""
        return self.copy()

    def masks(self, draft: Sequence[int] = ()) -> Masks:
        """What is allowed now, and after each token of the draft. None where that fails.

        A failure is left for `allowed` to report, if the text ever gets there.
        """
        masks: list[Allowed | None] = []
        ahead = self.copy() if draft else self
        with contextlib.suppress(DunnockError):
            masks.append(ahead.allowed())
            for token in draft:
                if masks[-1] is not None and not holds(masks[-1], token):
                    break
                ahead.advance(token)
                masks.append(ahead.allowed())
        return masks + [None] * (len(draft) + 1 - len(masks))

    @abstractmethod
    def copy(self) -> Self: ...

    @abstractmethod
    def allowed(self) -> Allowed | None:
        """Not to be written to. None allows all. Raises if nothing can follow."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Takes an allowed token that is not a stop token."""

    @abstractmethod
    def forced(self) -> list[int]:
        """A draft: the usual tokens of the text that must come next."""

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether the text so far is in the language."""

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether it is complete, and nothing may be added."""
