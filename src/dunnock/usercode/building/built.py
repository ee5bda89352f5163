"""What every source of a module gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dunnock.usercode.settings.answers import Answer


@dataclass(frozen=True)
class Built:
    """A module that is Dunnock's to change, and what came to light in building it.

    `recorded` holds the checkpoint's settings. The fields after it are those of `UserModel`.
    """

    module: torch.nn.Module
    answers: Mapping[str, Answer] = field(default_factory=dict)
    recorded: Mapping[str, Any] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    tokenizer: object = None
    sources: tuple[Path, ...] = ()
    file: Path | None = None
    step: int | None = None
    loss: float | None = None
    searched: tuple[Path, ...] = ()
