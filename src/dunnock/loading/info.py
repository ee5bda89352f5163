"""What was loaded."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    family: str
    file: str
    step: int | None
    """The training step, and the loss there, where the files record them."""
    loss: float | None
    settings: dict[str, Any]
    parameters: int
    context: int
    defaults: dict[str, Any]
    """The model's own values of options."""
    assumptions: list[str]
    bits: int = 0
    """8 or 4, or 0 for the weights as stored."""
    mean_kl: float | None = None
    """At 4 bits: the divergence from the weights as stored, in nats, on the model's own text."""
