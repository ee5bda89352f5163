"""Sequences: tokens in the cache, and the pages and slots that hold them."""

import hashlib
from array import array
from collections.abc import Callable

from dunnock.backends.protocol import PAGE_POSITIONS
from dunnock.engine.pages import PagePool, SlotPool

_Copy = Callable[[int, int], None]


def _chained(previous: bytes, tokens: list[int]) -> bytes:
    """Names a page by its tokens and all before them. Prompts are not trusted to avoid a clash."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class Sequence:
    """Full pages are immutable and may be shared. Only the last page is ever written.

    The slot is its own, and holds the state after all its tokens. Tokens past a mark may be taken
    back, so their pages are shared with nobody.
    """

    __slots__ = (
        "_digest",
        "_pool",
        "_published",
        "_reusable",
        "mark",
        "pages",
        "slot",
        "tokens",
        "two_way",
    )

    def __init__(self, pool: PagePool, slot: int, two_way: int, reusable: bool) -> None:
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.slot = slot
        self.two_way = two_way
        self.mark: int | None = None
        self._pool = pool
        # The keys of a two-way prompt depend on tokens that come after them.
        self._reusable = reusable and two_way <= 1
        self._published = 0  # positions, in whole pages
        self._digest = b""  # of those positions

    def reuse(self, tokens: list[int], most: int) -> int:
        """Takes over cached pages for at most `most` of the next tokens, and says how many."""
        taken = 0
        at_boundary = len(self.tokens) == self._published == len(self.pages) * PAGE_POSITIONS
        while self._reusable and at_boundary and taken + PAGE_POSITIONS <= most:
            page_tokens = tokens[taken : taken + PAGE_POSITIONS]
            digest = _chained(self._digest, page_tokens)
            if (page := self._pool.find(digest)) is None:
                break
            self._pool.share(page)
            self.pages.append(page)
            self.tokens += page_tokens
            self._published, self._digest = len(self.tokens), digest
            taken += PAGE_POSITIONS
        return taken

    def make_room(self, length: int) -> None:
        while len(self.pages) < self._pool.needed_for(length):
            self.pages.append(self._pool.allocate())

    def extend(self, tokens: list[int]) -> None:
        """Records that a step has written these tokens."""
        self.tokens += tokens
        while len(self.tokens) - self._published >= PAGE_POSITIONS and self._reusable:
            if self.mark is not None:
                break
            start = self._published
            self._digest = _chained(self._digest, self.tokens[start : start + PAGE_POSITIONS])
            self._pool.publish(self.pages[start // PAGE_POSITIONS], self._digest)
            self._published += PAGE_POSITIONS

    def truncate(self, length: int) -> None:
        """To its mark at most, which goes. The slot is for the lease to put right."""
        assert self.mark is not None
        assert length >= self.mark
        self.mark = None
        del self.tokens[length:]
        while len(self.pages) > self._pool.needed_for(length):
            self._pool.release(self.pages.pop())
        self.extend([])

    def keep_private(self) -> None:
        """From here on, its pages hold more than their tokens say, so no other may reuse them."""
        self._reusable = False

    def become(self, parent: "Sequence", copy_page: _Copy) -> None:
        """Makes this empty sequence a fork of `parent`."""
        full = len(parent.tokens) // PAGE_POSITIONS
        for page in parent.pages[:full]:
            self._pool.share(page)
            self.pages.append(page)
        self.make_room(len(parent.tokens))
        if len(self.pages) > full:
            copy_page(parent.pages[full], self.pages[full])
        self.tokens, self.two_way = parent.tokens.copy(), parent.two_way
        self._reusable, self._published = parent._reusable, parent._published
        self._digest = parent._digest

    def clear(self) -> None:
        # The end goes first, and so is recycled first: a page is no use without those before it.
        while self.pages:
            self._pool.release(self.pages.pop())


class Lease:
    """The sequences of one job. Whatever it still holds when the job ends is released."""

    def __init__(self, pool: PagePool, slots: SlotPool, copy_page: _Copy, copy_slot: _Copy) -> None:
        self._pool, self._slots = pool, slots
        self._copy_page, self._copy_slot = copy_page, copy_slot
        self._sequences: set[Sequence] = set()
        self._marked: dict[Sequence, int] = {}  # slots that hold the state at a mark

    def start(self, *, two_way: int = 0, reusable: bool = True) -> Sequence:
        """An empty sequence, whose first `two_way` positions will all see each other."""
        # Pages stand for a prefix only if they are all that the model remembers of it.
        only_pages = self._pool.page_bytes > 0 and not self._slots.slot_bytes
        sequence = Sequence(self._pool, self._slots.allocate(), two_way, reusable and only_pages)
        self._sequences.add(sequence)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        child = self.start()
        child.become(parent, self._copy_page)
        if self._slots.slot_bytes:
            self._copy_slot(parent.slot, child.slot)
        return child

    def mark(self, sequence: Sequence) -> None:
        """What follows may be taken back. Until `rewind`, that takes a second slot."""
        sequence.mark = len(sequence.tokens)
        if self._slots.slot_bytes:
            self._marked[sequence] = self._slots.allocate()
            self._copy_slot(sequence.slot, self._marked[sequence])

    def rewind(self, sequence: Sequence, length: int) -> list[int]:
        """Cuts a marked sequence to that length, and gives the tokens that must be fed again.

        State cannot be cut, so a recurrent sequence that loses any token goes back to its mark.
        """
        again: list[int] = []
        if (spare := self._marked.pop(sequence, None)) is not None:
            if length < len(sequence.tokens):
                again = sequence.tokens[sequence.mark : length]
                sequence.slot, spare = spare, sequence.slot
            self._slots.release(spare)
        sequence.truncate(length - len(again))
        return again

    def release(self, sequence: Sequence) -> None:
        if sequence in self._marked:
            self._slots.release(self._marked.pop(sequence))
        sequence.clear()
        self._slots.release(sequence.slot)
        self._sequences.remove(sequence)

    def close(self) -> None:
        for sequence in list(self._sequences):
            self.release(sequence)
