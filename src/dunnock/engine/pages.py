"""Page numbers: who shares them, and which hold a prefix worth keeping. Slot numbers too."""

from collections import OrderedDict

from dunnock.backends.protocol import PAGE_POSITIONS


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


class PagePool:
    """Hands out at most `limit` pages, old numbers before new, as a new one costs memory.

    A full page that was published stays findable after its last user has gone. Once there are
    more than `idle_limit` of those, the oldest is recycled before the pool grows.
    If `page_bytes` is 0, the model needs no pages.
    """

    def __init__(self, limit: int, page_bytes: int, idle_limit: int) -> None:
        self.limit = limit
        self.page_bytes = page_bytes
        self._idle_limit = idle_limit
        self._users: list[int] = []  # by page number
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free) - len(self._idle)

    def needed_for(self, positions: int) -> int:
        return pages_for(positions) if self.page_bytes else 0

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._idle) > self._idle_limit or len(self._users) == self.limit:
            # Admission has reserved every page in use, so a full pool has an idle one.
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        else:
            page = len(self._users)
            self._users.append(0)
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page] > 0:
            return
        if page in self._digest_of:
            self._idle[page] = None
        else:
            self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later sequences whose tokens so far have this digest."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)


class SlotPool:
    """Hands out at most `limit` slots, each the recurrent state of one sequence.

    If `slot_bytes` is 0, the model has no state, and the numbers mean nothing.
    """

    def __init__(self, limit: int, slot_bytes: int) -> None:
        self.limit = limit
        self.slot_bytes = slot_bytes
        self._made = 0
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return self._made - len(self._free)

    def needed_for(self, sequences: int) -> int:
        return sequences if self.slot_bytes else 0

    def allocate(self) -> int:
        if self._free:
            return self._free.pop()
        self._made += 1
        return self._made - 1

    def release(self, slot: int) -> None:
        self._free.append(slot)
