"""The back end on the C++ core."""

from dunnock.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
