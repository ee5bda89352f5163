"""Run small and home-trained language models, fast, straight from their checkpoints."""

from dunnock.decoding.request import Request
from dunnock.decoding.results import (
    Alternative,
    Chunk,
    Completion,
    Contender,
    Score,
    Stage,
    Step,
    Timing,
    TokenLogprob,
)
from dunnock.errors import DunnockError
from dunnock.loading import ModelInfo
from dunnock.model import Model, load

__version__ = "0.1.0"

__all__ = [
    "Alternative",
    "Chunk",
    "Completion",
    "Contender",
    "DunnockError",
    "Model",
    "ModelInfo",
    "Request",
    "Score",
    "Stage",
    "Step",
    "Timing",
    "TokenLogprob",
    "load",
]
