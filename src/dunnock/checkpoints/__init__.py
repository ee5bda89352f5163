"""Files to tensors and settings. Opening a checkpoint runs no code."""

from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.opening import open_checkpoint
from dunnock.checkpoints.tensor import Tensor

__all__ = ["Checkpoint", "Tensor", "open_checkpoint"]
