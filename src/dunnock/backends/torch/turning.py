"""`Turn`, with the draws of `plan/turning.py`.

The host mixes each vector's 64-bit key, as PyTorch has no unsigned arithmetic of that width. The
device expands the key into a Gaussian vector.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dunnock.backends.torch.batching import Piece, Shape
from dunnock.backends.torch.devices import Device
from dunnock.backends.torch.frames import Frame, Kernel
from dunnock.plan import Value, ops
from dunnock.plan.turning import SINK_POSITIONS

_LOW_HALF = 0xFFFFFFFF
_TINY = float(np.finfo(np.float32).tiny)

Words = NDArray[np.uint64]


class Turns:
    """A plan's turns. Each vector of each has a column in the inputs `streams` and `angles`."""

    def __init__(self) -> None:
        self._sites: list[int] = []  # by column
        self._heads: list[int] = []

    def dosed(self, pieces: Sequence[Piece]) -> frozenset[int]:
        """The sites at which any of these has noise. The rest are left out of the step."""
        doses = [piece.noise.doses for piece in pieces if piece.noise and self._sites]
        return frozenset(site for each in doses for site, dose in enumerate(each) if dose)

    def inputs(self, pieces: Sequence[Piece], shape: Shape) -> dict[str, NDArray[Any]]:
        sites, heads = np.array(self._sites), np.array(self._heads)
        streams = np.zeros((shape.sequences, shape.tokens, len(sites), 2), np.int64)
        angles = np.zeros(streams.shape[:3], np.float32)
        for index, piece in enumerate(pieces):
            if piece.noise is None:
                continue
            positions, count = np.arange(piece.start, piece.stop)[:, None], len(piece.tokens)
            keys = _mixed(_mixed(_mixed(np.uint64(piece.noise.key), positions), sites), heads)
            streams[index, :count] = np.stack([keys & _LOW_HALF, keys >> 32], axis=-1)
            shares = (_mixed(keys, np.zeros(1)) >> 40) / 2**24
            doses = np.asarray(piece.noise.doses)[sites] * (positions >= SINK_POSITIONS)
            angles[index, :count] = shares * doses
        return {"streams": streams, "angles": angles}

    def kernel(self, op: ops.Turn, value: Value, device: Device) -> Kernel:
        width = value.shape[-1]
        size, vectors = width - op.spared, value.size // width
        columns = slice(len(self._sites), len(self._sites) + vectors)
        self._sites += [op.site] * vectors
        self._heads += range(op.first_head, op.first_head + vectors)
        counters = device.tensor(np.arange(-(-size // 2), dtype=np.int64) * 0x9E3779B9)

        def run(frame: Frame, x: Tensor) -> Tensor:
            batch = frame.batch
            if op.site not in batch.dosed:
                return x
            streams, angles = (
                batch.inputs[name].flatten(0, 1)[:, columns] for name in ("streams", "angles")
            )
            whole = x.reshape(-1, vectors, width)
            target = _gaussian(streams[..., None] + counters)[..., :size]
            turned = _towards(whole[..., :size], target, angles[..., None])
            return torch.cat([turned, whole[..., size:]], -1).view(x.shape)

        return run


def _mixed(state: Words | np.uint64, values: NDArray[Any]) -> Words:
    bits: Words = state + (values.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> 31)


def _gaussian(bits: Tensor) -> Tensor:
    """`[..., 2, pairs]` to `[..., 2 * pairs]`."""
    bits = bits & _LOW_HALF
    # Less 2 ** 32, a multiplier gives the same low half, and cannot overflow 63 bits.
    bits = (bits ^ bits >> 16) * (0x85EBCA6B - 2**32) & _LOW_HALF
    bits = (bits ^ bits >> 13) * (0xC2B2AE35 - 2**32) & _LOW_HALF
    first, second = ((((bits ^ bits >> 16) >> 9).float() + 0.5) / 2**23).unbind(-2)
    radii, bearings = (-2 * first.log()).sqrt(), 2 * math.pi * (second - 0.5)
    return torch.cat([radii * bearings.cos(), radii * bearings.sin()], -1)


def _towards(x: Tensor, target: Tensor, angles: Tensor) -> Tensor:
    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    square = dot(x, x)
    length = square.sqrt()
    unit = x / length
    aside = target - unit * dot(target, unit)
    across = dot(aside, aside).sqrt()
    turned = x * angles.cos() + aside * (length * angles.sin() / across)
    can_turn = (angles != 0) & (square >= _TINY) & (square < torch.inf) & (across > 0)
    return torch.where(can_turn, turned, x)
