"""Run small and home-trained language models, fast, straight from their checkpoints."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from dunnock.loading.info import ModelInfo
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

_HOMES = dict.fromkeys(__all__, "decoding.results") | {
    "DunnockError": "errors",
    "Model": "model",
    "ModelInfo": "loading.info",
    "Request": "decoding.request",
    "load": "model",
}

if not TYPE_CHECKING:  # or else a checker would accept any name

    def __getattr__(name: str) -> object:
        """Imports wait for first use, so the command can take charge of Ctrl-C before them."""
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'dunnock' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(f"dunnock.{_HOMES[name]}"), name)
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
