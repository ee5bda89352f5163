"""Places values in a row's frame, reusing the room of those that are no longer needed."""

from dunnock import _native
from dunnock.errors import DunnockError

_LINE_FLOATS = 16
_MOST_FLOATS = 1 << 28  # as in native/require.h


class Frame:
    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # of what is in use, by start

    def allocate(self, width: int) -> _native.Slot:
        """The first gap that fits, starting on a cache line."""
        size = -(-width // _LINE_FLOATS) * _LINE_FLOATS
        offset = 0
        for start, end in sorted(self._ends.items()):
            if start - offset >= size:
                break
            offset = end
        if offset + size > _MOST_FLOATS:
            raise DunnockError(
                f"This model holds over {_MOST_FLOATS:,} floats at once for one token, which is "
                "the limit."
            )
        self._ends[offset] = offset + size
        return _native.Slot(_native.FRAME, offset, width)

    def free(self, slot: _native.Slot) -> None:
        if slot.space == _native.FRAME:
            del self._ends[slot.offset]
