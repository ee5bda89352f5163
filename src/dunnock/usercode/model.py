"""A user's module, with its weights and one way to call it however it was written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

ASSUMED_CONTEXT = 1024  # where nothing records one


@dataclass(frozen=True)
class Stepper:
    """The module's own way to run one token over carried state, for a batch of one."""

    initial: Callable[[], list[torch.Tensor]]
    """Fresh state for the start of a text, as a flat list. Its shapes never change."""
    step: Callable[[torch.Tensor, list[torch.Tensor], int], tuple[torch.Tensor, list[torch.Tensor]]]
    """(ids [1, 1], state, position) to (logits [1, rows], state). It may write to the old state."""

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """ids [1, T] to [T, rows], from the start of a text."""
        state, rows = self.initial(), []
        for position in range(ids.shape[1]):
            row, state = self.step(ids[:, position : position + 1], state, position)
            rows.append(row)
        return torch.cat(rows)


@dataclass(frozen=True)
class UserModel:
    """Calls run on the CPU in float32, and need `torch.inference_mode` around them."""

    module: torch.nn.Module
    name: str
    logits: Callable[[torch.Tensor], torch.Tensor]
    """ids [1, T] to [T, rows], or to the last position's [1, rows] unless `all_positions`.

    It reads no value of a tensor, so that it can be recorded.
    """
    all_positions: bool
    rows: int
    context: int | None
    """What the settings, the module or its tables say, if anything."""
    stepper: Stepper | None = None
    """Only one that agrees with `logits`."""
    shortest: int = 1
    """The fewest ids that `logits` accepts."""
    tokenizer: object = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    sources: tuple[Path, ...] = ()
    """Every file of the user's that was imported or read to build it, the weights aside."""
    file: Path | None = None
    step: int | None = None
    loss: float | None = None
    searched: tuple[Path, ...] = ()
    """The folders where a new or changed config could alter a setting that no shape confirms."""
    step_difference: float | None = None
    """The largest gap between the logits of the module's step and `logits`, if it has a step."""
