"""What every reader produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dunnock.checkpoints.tensor import Tensor


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the file of weights, or the index of its shards
    format: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # as the files record them
    generation: dict[str, Any] = field(default_factory=dict)  # recorded decoding settings
    step: int | None = None
    loss: float | None = None
    extras: Mapping[str, object] = field(default_factory=dict)
    """The file's entries that hold no tensor, such as `stoi` or `config`, as plain data."""
    module_class: str | None = None  # of a module that was saved whole
