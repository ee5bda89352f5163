"""From a source to a running model."""

from dunnock.loading.assembly import Loaded, assemble
from dunnock.loading.info import ModelInfo

__all__ = ["Loaded", "ModelInfo", "assemble"]
