"""From a source to a running model."""

from dunnock.families.settings import LONGEST_CONTEXT
from dunnock.loading.assembly import Loaded, assemble, prepare
from dunnock.loading.info import ModelInfo
from dunnock.loading.runtime import checked_runtime
from dunnock.loading.source import checked_source

__all__ = [
    "LONGEST_CONTEXT",
    "Loaded",
    "ModelInfo",
    "assemble",
    "checked_runtime",
    "checked_source",
    "prepare",
]
