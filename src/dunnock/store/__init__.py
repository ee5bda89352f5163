"""One versioned format on safetensors, for packs, draft heads and the cache."""

from dunnock.store.cache import CalibrationCache, CaptureCache
from dunnock.store.container import is_stored
from dunnock.store.heads import DraftHead
from dunnock.store.models import Stored, open_head, open_stored, save, save_head
from dunnock.store.tokenizers import can_store

__all__ = [
    "CalibrationCache",
    "CaptureCache",
    "DraftHead",
    "Stored",
    "can_store",
    "is_stored",
    "open_head",
    "open_stored",
    "save",
    "save_head",
]
