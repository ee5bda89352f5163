"""The protocol, over PyTorch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dunnock.backends.protocol import PAGE_POSITIONS, Masks, Noise, Outputs, Span
from dunnock.backends.torch.batching import (
    Piece,
    masks_of,
    rectangles,
    shape_of,
    table_of,
    wanted_rows,
)
from dunnock.backends.torch.devices import Device, UnlessOutOfMemory
from dunnock.backends.torch.frames import Batch
from dunnock.backends.torch.joining import join_ropes
from dunnock.backends.torch.program import FAULT, Program
from dunnock.backends.torch.replay import Replays
from dunnock.backends.torch.storage import Store
from dunnock.backends.torch.weights import Weights
from dunnock.errors import OutsideTableError
from dunnock.plan import Layout, Plan

_Result = TypeVar("_Result")


class Cache(NamedTuple):
    pages: Store
    slots: Store
    replays: Replays

    def vacate(self) -> None:
        self.replays.clear()
        self.pages.park()
        self.slots.park()


class TorchBackend:
    name = "torch"

    def __init__(self, device: Device) -> None:
        self.device = device
        self.description = f"PyTorch on {device}"
        self._weights = Weights(device)
        self._narrower = "" if device.is_narrow else ", or use the dtype bfloat16"

    def compile(self, plan: Plan) -> Program:
        def compiled() -> Program:
            self._weights.upload(plan)
            return Program(join_ropes(plan), self.device, self._weights)

        return self.device.explained(compiled, "the model's weights", f"Free some{self._narrower}")

    def detached(self, plan: Plan) -> Plan:
        return self._weights.detached(plan)

    def new_cache(self, layout: Layout, pages: int, slots: int = 0) -> Cache:
        device = self.device
        half = device.dtype if device.is_narrow else torch.float16
        channels = [
            ((PAGE_POSITIONS, heads, keys + values), half if halves else torch.float32)
            for heads, keys, values, halves in layout.channels
        ]
        states = [((size,), torch.float32) for size in layout.states]
        stores = Store(device, channels, pages), Store(device, states, slots)
        return Cache(*stores, Replays(device, *stores))

    def copy_page(self, cache: Cache, source: int, target: int, /) -> None:
        def copy() -> None:
            self._admit(cache, (source, target), ())
            cache.pages.copy(source, target)

        self._explained(copy, cache)

    def copy_slot(self, cache: Cache, source: int, target: int, /) -> None:
        def copy() -> None:
            self._admit(cache, (), (source, target))
            cache.slots.copy(source, target)

        self._explained(copy, cache)

    def run(
        self, program: Program, cache: Cache, step: list[Span], masks: Masks = (), /
    ) -> Outputs:
        return self.run_noised(program, cache, step, [None] * len(step), masks)

    def run_noised(
        self,
        program: Program,
        cache: Cache,
        step: list[Span],
        noises: Sequence[Noise | None],
        masks: Masks = (),
        /,
    ) -> Outputs:
        _check(program, cache, step, masks)
        return self._explained(lambda: self._step(program, cache, step, noises, masks), cache)

    def _step(
        self,
        program: Program,
        cache: Cache,
        step: list[Span],
        noises: Sequence[Noise | None],
        masks: Masks,
    ) -> Outputs:
        device = self.device
        pages = [page for span in step for page in span[2]]
        self._admit(cache, pages, [span[5] for span in step])
        count = sum([span[3] for span in step])
        hosts = {
            name: device.host_rows(count, size)
            for name, size in program.sizes.items()
            if name is not FAULT
        }
        order: list[int] = []  # for each row of the hosts, the step's own number
        faults = []
        for pieces in rectangles(step, noises, program.appetite, cache.slots.has_parts):
            first = len(order)
            order += [piece.row + row for piece in pieces for row in range(piece.wanted)]
            for name, rows in self._rectangle(program, cache, pieces, masks).items():
                if name is FAULT:
                    faults.append(device.host_rows(1, 1))
                    device.download(rows[:1], faults[-1])
                elif len(order) > first:
                    device.download(rows[: len(order) - first], hosts[name][first : len(order)])
        device.wait()
        if any(faults):
            raise OutsideTableError
        in_order = slice(None) if order == sorted(order) else np.argsort(order)
        return {name: host.numpy()[in_order] for name, host in hosts.items()}

    def _rectangle(
        self, program: Program, cache: Cache, pieces: list[Piece], masks: Masks
    ) -> Mapping[str | None, Tensor]:
        """Each output, with the wanted rows first."""
        shape, dosed = shape_of(pieces), program.turns.dosed(pieces)
        arrays: dict[str, NDArray[Any]] = program.turns.inputs(pieces, shape) if dosed else {}
        arrays["table"] = table_of(pieces, shape, cache.pages.places, cache.slots.places)
        if masks and program.mask_words:
            arrays["masks"] = masks_of(pieces, shape, masks, program.mask_words)
        if shape.tokens == 1:
            return cache.replays.run(program, shape, dosed, arrays)
        self.device.make_room(program.appetite.bytes_for(shape))
        inputs = {name: self.device.tensor(array) for name, array in arrays.items()}
        wanted = self.device.tensor(wanted_rows(pieces, shape))
        batch = Batch(shape, inputs, dosed, cache.pages.tensors, cache.slots.tensors)
        return program.run(batch, wanted)

    def _admit(self, cache: Cache, pages: Collection[int], slots: Collection[int]) -> None:
        """What fills the device may be no more than the pages of finished requests."""
        with UnlessOutOfMemory():
            cache.pages.admit(pages)
            return cache.slots.admit(slots)
        cache.vacate()
        self.device.release_memory()
        cache.pages.admit(pages)
        return cache.slots.admit(slots)

    def _explained(self, work: Callable[[], _Result], cache: Cache) -> _Result:
        advice = f"Ask for fewer tokens or samples at once, or lower cache_mb{self._narrower}"
        return self.device.explained(work, "this request", advice, cache.vacate)


def _check(program: Program, cache: Cache, step: list[Span], masks: Masks) -> None:
    """On the host, where a mistake is an exception. On the device it could be another's page."""
    if masks and len(masks) != sum([span[3] for span in step]):
        raise ValueError("each wanted row needs a mask, or None")
    most_tokens, most_positions = program.limits["token"], program.limits["position"]
    for tokens, start, pages, wanted, two_way, _ in step:
        stop = start + len(tokens)
        if not tokens or start < 0 or not 0 <= wanted <= len(tokens):
            raise ValueError("a span has at least one token, and no more are wanted than it has")
        if cache.pages.has_parts and stop > len(pages) * PAGE_POSITIONS:
            raise ValueError("a span has too few pages")
        if min(tokens) < 0 or max(tokens) >= most_tokens or stop > most_positions:
            raise ValueError("an index lies outside its table")
        if two_way > 1 and program.causal_only:
            raise ValueError("this plan cannot take a two-way prompt")
