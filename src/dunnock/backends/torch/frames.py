"""What ops know of the rectangle that they run on. Nothing here reads a tensor's values."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dunnock.backends.protocol import PAGE_POSITIONS
from dunnock.backends.torch.batching import (
    COUNT,
    SLOT,
    START,
    TOKENS,
    TWO_WAY,
    Shape,
    in_whole_pages,
)
from dunnock.backends.torch.storage import SPARE

# Two positions of the spare page. A weight of zero would not hide a NaN that an earlier owner left
# in a page, so whatever lies past a sequence's end is read from the first, which is never written.
_ZEROS = SPARE * PAGE_POSITIONS
_DISCARDED = _ZEROS + 1

_Result = TypeVar("_Result")


class Sight(NamedTuple):
    """The keys that a rectangle's queries may see."""

    positions: Tensor  # [sequences, keys]
    addresses: Tensor  # [sequences * keys]
    seen: Tensor  # [sequences, 1, tokens, keys]


class Batch:
    """Addresses and masks are worked out once from the table, and serve every layer.

    An address is a row of a channel whose pages are laid end to end.
    """

    def __init__(
        self,
        shape: Shape,
        inputs: Mapping[str, Tensor],
        dosed: frozenset[int],
        channels: Sequence[Tensor],
        states: Sequence[Tensor],
    ) -> None:
        self.shape, self.inputs, self.channels, self.states = shape, inputs, channels, states
        self.dosed = dosed  # the sites that have noise
        table = inputs["table"]
        self.start, self._count, self._two_way = (
            table[:, column, None] for column in (START, COUNT, TWO_WAY)
        )
        self.slots = table[:, SLOT].contiguous()
        self.tokens = table[:, TOKENS : TOKENS + shape.tokens]
        self._pages = table[:, TOKENS + shape.tokens :]
        offsets = torch.arange(shape.tokens, device=table.device)
        self.live = offsets < self._count  # [sequences, tokens]
        # Padding takes its sequence's first position, which every table of positions has.
        self.positions = self.start + offsets * self.live
        self.faults: list[Tensor] = []
        self._kept: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        if key not in self._kept:
            self._kept[key] = make()
        result: _Result = self._kept[key]
        return result

    def _addresses(self, positions: Tensor, real: Tensor, otherwise: int) -> Tensor:
        positions = positions.clamp(0, self.shape.keys - 1)
        pages = self._pages.gather(1, positions // PAGE_POSITIONS)
        addresses = torch.add(positions % PAGE_POSITIONS, pages, alpha=PAGE_POSITIONS)
        return addresses.masked_fill_(~real, otherwise).flatten()

    @functools.cached_property
    def _targets(self) -> Tensor:
        return self._addresses(self.positions, self.live, _DISCARDED)

    def write(self, channel: int, rows: Tensor) -> None:
        cached = self.channels[channel].flatten(0, 1)
        cached.index_copy_(0, self._targets, fitted(rows, cached.dtype))

    def read(self, channel: int, addresses: Tensor) -> Tensor:
        return self.channels[channel].flatten(0, 1).index_select(0, addresses)

    def earlier(self, distance: int) -> Tensor:
        """Each row's address so many positions back. Before the start, it holds zeros."""
        positions = self.positions
        return self.once(
            ("earlier", distance),
            lambda: self._addresses(positions - distance, positions >= distance, _ZEROS),
        )

    def sight(self, window: int | None) -> Sight:
        return self.once(("sight", window), lambda: self._sight(window))

    def _sight(self, window: int | None) -> Sight:
        sequences, tokens, keys = self.shape
        if window is not None:
            keys = min(keys, in_whole_pages(window + tokens - 1))
        positions = torch.arange(keys, device=self.start.device).expand(sequences, keys)
        if window is not None:
            positions = positions + (self.start - (window - 1)).clamp(min=0)
        written = positions < self.start + self._count
        # Padding sees its own position too, as a softmax over nothing is NaN.
        ends = torch.minimum(self._two_way, self.start + self._count).maximum(self.positions + 1)
        seen = positions[:, None] < ends[..., None]
        if window is not None:
            seen &= positions[:, None] > (self.positions - window)[..., None]
        return Sight(positions, self._addresses(positions, written, _ZEROS), seen[:, None])


class Frame(NamedTuple):
    """The rows that ops run on: all of a batch's, the wanted ones, or one step of a scan."""

    batch: Batch
    live: Tensor  # [rows]: false for padding
    masks: Tensor | None = None  # [rows, words], of the tokens that constraints allow

    @property
    def rows(self) -> int:
        return self.live.shape[0]

    def select(self, rows: Tensor) -> "Frame":
        masks = None if self.masks is None else self.masks.index_select(0, rows)
        return Frame(self.batch, self.live.index_select(0, rows), masks)

    def checked(self, indices: Tensor, count: int) -> Tensor:
        """Indices that are safe to use. On CUDA, a bad one would end all work in the process."""
        safe = indices.clamp(0, count - 1)
        wrong = (safe != indices).reshape(self.rows, -1) & self.live[:, None]
        self.batch.faults.append(wrong.any())
        return safe


Kernel = Callable[..., Tensor]
"""`(frame, *operands)` to a result. Each is `[rows, *shape]`, and may be a view."""


def fitted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In that type. float16 saturates, as it does in the native cache."""
    if dtype == torch.float16 and x.dtype != dtype:
        x = x.clamp(-65504, 65504)
    return x.to(dtype)
