"""A second model, whose steps a scheduler runs between its own."""

import functools
from collections.abc import Callable
from typing import Any

from dunnock.backends.protocol import Backend, Outputs
from dunnock.engine.costs import StepCosts
from dunnock.engine.pages import PagePool, SlotPool
from dunnock.engine.sequences import Lease


class Guest:
    """Its cache serves one scheduler, so it needs no lock.

    Jobs are admitted whatever it holds. One that finds no room in it goes on without it.
    """

    def __init__(
        self,
        backend: Backend,
        run: Callable[..., Outputs],
        cache: Any,
        pools: tuple[PagePool, SlotPool],
        *,
        rescores: bool = False,
    ) -> None:
        """`run` takes the cache and the spans, and then any masks or else the floats of each."""
        self.pool, self.slots = pools
        self.rescores = rescores  # whether the program gains from masks
        self.costs = StepCosts()
        self.run = functools.partial(run, cache)
        self._copy_page = functools.partial(backend.copy_page, cache)
        self._copy_slot = functools.partial(backend.copy_slot, cache)
        self._reserved: dict[Lease, tuple[int, int]] = {}  # pages and slots

    def reserve(self, positions: int, slots: int) -> Lease | None:
        """Room for one sequence of that length. None if others have it for now."""
        wanted = self.pool.needed_for(positions), self.slots.needed_for(slots)
        pages, slots = map(sum, zip(wanted, *self._reserved.values(), strict=True))
        if pages > self.pool.limit or slots > self.slots.limit:
            return None
        lease = Lease(self.pool, self.slots, self._copy_page, self._copy_slot)
        self._reserved[lease] = wanted
        return lease

    def release(self, lease: Lease) -> None:
        lease.close()
        del self._reserved[lease]
