"""What the engine asks of a back end."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dunnock import _native
from dunnock.plan import PAGE_POSITIONS, Layout, Plan

__all__ = ["PAGE_POSITIONS", "Backend", "Outputs", "Span"]

Span = tuple[list[int], int, list[int], int, int]
"""Consecutive tokens of one sequence: `(tokens, start, pages, wanted, two_way)`.

`start` is the first token's position, and `pages` are those of the whole sequence. The last
`wanted` tokens give outputs. Positions below `two_way` all see each other. It is a bare tuple
because one is made for every token that is generated.
"""

Outputs = Mapping[str, _native.Output | NDArray[np.float32]]
"""Each output of a plan, as `[wanted rows, size]`, span after span. `np.asarray` takes either."""


class Backend(Protocol):
    """Programs and caches are the back end's own objects, which others only hand back."""

    name: str
    description: str

    def compile(self, plan: Plan) -> Any:
        """A program. Programs share the matrices that their plans share."""

    def new_cache(self, layout: Layout, pages: int) -> Any:
        """A cache that takes memory only for the pages that get used."""

    def run(self, program: Any, cache: Any, step: list[Span], /) -> Outputs:
        """Prefill, decode and any mix of them. Running a step twice does no harm."""

    def copy_page(self, cache: Any, source: int, target: int, /) -> None: ...
