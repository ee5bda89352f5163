"""A user's PyTorch module, run as it is. Importing this imports PyTorch."""

from dunnock.backends.module.backend import ModuleBackend
from dunnock.backends.module.calls import Caller

__all__ = ["Caller", "ModuleBackend"]
