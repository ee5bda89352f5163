"""What the engine asks of a back end."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dunnock import _native
from dunnock.plan import PAGE_POSITIONS, Layout, Plan
from dunnock.plan.turning import Noise, Site

__all__ = [
    "PAGE_POSITIONS",
    "Allowed",
    "Backend",
    "Masks",
    "Noise",
    "Outputs",
    "PlanBackend",
    "Site",
    "Span",
]

Span = tuple[list[int], int, list[int], int, int, int]
"""Consecutive tokens of one sequence: `(tokens, start, pages, wanted, two_way, slot)`.

`start` is the first token's position, and `pages` are those of the whole sequence, or none if the
layout has no channels. The last `wanted` tokens give outputs. Positions below `two_way` all see
each other. `slot` holds the sequence's state after `start` positions, and means nothing if the
layout has no states. It is a bare tuple because one is made for every token that is generated.
"""

Allowed = NDArray[np.int32]
"""Bit `t % 32` of word `t // 32` allows token `t`. Tokens past its end are not allowed."""

Masks = Sequence[Allowed | None]
"""For each wanted row of a step, span after span, what a constraint allows there, if any does.

A mask removes nothing. It only guides a head that has exact weights (`ops.Head`), which rescores
the row's best allowed tokens as well as its best of all. Both are chosen by the first pass's
logits. Other ops, and heads within a scan, ignore it.
"""

Outputs = Mapping[str, _native.Output | NDArray[np.float32]]
"""Each output of a plan, as `[wanted rows, size]`, span after span. `np.asarray` takes either."""


class Backend(Protocol):
    """Programs and caches are the back end's own objects, which others only hand back."""

    name: str
    description: str

    def compile(self, plan: Plan) -> Any:
        """A program. Programs share the matrices that their plans share."""

    def new_cache(self, layout: Layout, pages: int, slots: int = 0) -> Any:
        """A cache that takes memory only for the pages and slots that get used."""

    def run(self, program: Any, cache: Any, step: list[Span], /) -> Outputs:
        """Prefill, decode and any mix of them. A sequence has at most one span in a step.

        State is updated in place, and starts afresh at position 0 whatever its slot held. So a
        step may be run again, even after it was cut short, only if the layout has no states.
        """

    def copy_page(self, cache: Any, source: int, target: int, /) -> None: ...

    def copy_slot(self, cache: Any, source: int, target: int, /) -> None: ...


class PlanBackend(Backend, Protocol):
    """One that runs plans, and so can run a changed plan over the same weights and cache."""

    def detached(self, plan: Plan) -> Plan:
        """A plan that has been compiled, in a form to keep: no weight is held twice.

        Only this back end can compile it, or whatever a pass makes of it.
        """

    def run(self, program: Any, cache: Any, step: list[Span], masks: Masks = (), /) -> Outputs:
        """The engine gives masks only if the plan `rescores`, and some row has one."""

    def run_noised(
        self,
        program: Any,
        cache: Any,
        step: list[Span],
        noises: Sequence[Noise | None],
        masks: Masks = (),
        /,
    ) -> Outputs:
        """As `run`, with the noise of each span. Without any, a `Turn` changes nothing."""
