"""What decoding asks of a constraint."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from dunnock.decoding.constraints.lexicon import Allowed


class Constraint(ABC):
    def after(self, prompt: Sequence[int]) -> Self:
        """A copy for the text that follows this prompt, on which a leading space may depend."""
        return self.copy()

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
