"""What a family is, and what it says about a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from dunnock.checkpoints import Checkpoint
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.plan import Value


@dataclass(frozen=True)
class Description:
    family: str
    logits: Value
    context: int
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Options of its own. Without a template, a prompt gets what its tokenizer adds."""
    start_token: int | None = None
    """What an empty prompt becomes."""
    tokenizer_files: tuple[str, ...] = ()
    """Where its tokenizer usually is, relative to the checkpoint's folder or one above."""

    # These are filled in from the family's use of its `Settings` and `Weights`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    parameters: int = 0


class Family(Protocol):
    """A module with these two functions."""

    def recognises(self, checkpoint: Checkpoint) -> bool: ...
    def describe(
        self, checkpoint: Checkpoint, settings: Settings, weights: Weights
    ) -> Description: ...
