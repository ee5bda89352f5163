"""From a source to a running model."""

from dunnock.families.settings import LONGEST_CONTEXT
from dunnock.loading.assembly import Loaded, assemble, prepare
from dunnock.loading.info import ModelInfo
from dunnock.loading.runtime import checked_runtime
from dunnock.loading.source import Source, checked_source

__all__ = [
    "LONGEST_CONTEXT",
    "Loaded",
    "ModelInfo",
    "Source",
    "assemble",
    "checked_runtime",
    "checked_source",
    "prepare",
]
