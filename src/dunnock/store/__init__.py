"""One versioned format on safetensors, for packs and for the cache of captures and calibrations."""

from dunnock.store.cache import CalibrationCache, CaptureCache
from dunnock.store.container import is_stored
from dunnock.store.models import Stored, open_stored, save
from dunnock.store.tokenizers import can_store

__all__ = [
    "CalibrationCache",
    "CaptureCache",
    "Stored",
    "can_store",
    "is_stored",
    "open_stored",
    "save",
]
