"""What a family is, and what it says about a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from dunnock.checkpoints import Checkpoint
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.plan import Value
from dunnock.text import Tokenizer


@dataclass(frozen=True)
class Tokenizers:
    """How a family's tokenizer is found."""

    files: tuple[str, ...] = ()
    """Patterns, relative to the checkpoint's folder, one above it, or the working folder."""
    or_gpt2: bool = False
    """Whether GPT-2's stands in when there is none and it fits."""
    adapt: Callable[[Tokenizer], Tokenizer] = lambda tokenizer: tokenizer


@dataclass(frozen=True)
class Description:
    family: str
    logits: Value
    context: int
    tokenizers: Tokenizers
    defaults: Callable[[Tokenizer], Mapping[str, Any]]
    """Options of its own. Without a template or stop tokens, those of the tokenizer apply."""
    start_token: int | None = None
    """What an empty prompt becomes, if not the tokenizer's own choice."""
    two_way: bool = False
    """Whether the tokens of a prompt all see each other."""

    # These are filled in from the family's use of its `Settings` and `Weights`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # of each tensor that is run


def plain_continuation(_: Tokenizer) -> Mapping[str, Any]:
    """The defaults of a script that adds nothing to its prompt, and never stops early."""
    return {"template": "{prompt}", "stop_tokens": ()}


class Family(Protocol):
    """A module with these two functions."""

    def recognises(self, checkpoint: Checkpoint, weights: Weights) -> bool: ...
    def describe(
        self, checkpoint: Checkpoint, settings: Settings, weights: Weights
    ) -> Description: ...
