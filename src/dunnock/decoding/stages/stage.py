"""What a stage is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dunnock._native import Candidates
from dunnock.options import Options
from dunnock.text import Tokenizer
from dunnock.text.tokenizer import PieceTokenizer


@dataclass(frozen=True, slots=True)
class Call:
    """What every sample of one call shares."""

    options: Options
    tokenizer: Tokenizer
    vocabulary: int
    stop_tokens: frozenset[int]
    biased: NDArray[np.int32]
    biases: NDArray[np.float64]

    def text_of(self, token: int) -> str:
        """With any leading space, which decoding a token alone may drop."""
        if isinstance(self.tokenizer, PieceTokenizer):
            return self.tokenizer.piece(token).decode(errors="replace")
        return self.tokenizer.decode([token]) if token < self.tokenizer.size else ""


@dataclass(slots=True)
class Turn:
    """Where one sample stands."""

    call: Call
    options: Options
    seed: int
    sample: int
    step: int = 0  # tokens generated so far


Function = Callable[[Candidates, Turn], None]


class Stateful(ABC):
    """A stage that remembers the text. Each sample or beam has its own."""

    @abstractmethod
    def __init__(self, call: Call, prompt: Sequence[int]) -> None: ...

    @abstractmethod
    def __call__(self, candidates: Candidates, turn: Turn) -> None: ...

    @abstractmethod
    def observe(self, token: int) -> None: ...

    @abstractmethod
    def copy(self) -> Self: ...


class NothingLeftError(Exception):
    """A stage has removed every token. That ends a beam, and is an error in a sample."""
