"""One versioned format on safetensors, for packs and for the cache of captured models."""

from dunnock.store.cache import CaptureCache
from dunnock.store.container import is_stored
from dunnock.store.models import Stored, open_stored, save
from dunnock.store.tokenizers import can_store

__all__ = ["CaptureCache", "Stored", "can_store", "is_stored", "open_stored", "save"]
