"""What `Turn` means, in plain NumPy. `native/kernels/turn.h` draws the same numbers.

Each draw is a hash of the noise's key, the position, the site and the head. No generator has a
state, so neither the order of work nor a row's neighbours can matter.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.plan.ops import Turn

SINK_POSITIONS = 6  # heads rest their spare attention on the first few, which are never turned
_WORD = (1 << 64) - 1

Kind = Literal["H", "Q", "A"]


class Site(NamedTuple):
    """The vectors of one kind in one layer, which share a dose."""

    kind: Kind
    depth: float  # i / n for layer i of n; attentions side by side are one layer


class Noise(NamedTuple):
    key: int  # 64 bits
    doses: Sequence[float]  # for each site, the largest angle: from 0 to pi


def draws(
    key: int, position: int, site: int, head: int, size: int
) -> tuple[float, NDArray[np.float64]]:
    """The share of the dose that one vector turns by, and a Gaussian vector to turn towards."""
    key = _mixed(_mixed(_mixed(key, position), site), head)
    pairs = -(-size // 2)
    radii = np.sqrt(-2 * np.log(_uniforms(key & 0xFFFFFFFF, pairs)))
    bearings = 2 * np.pi * (_uniforms(key >> 32, pairs) - 0.5)
    gaussian = np.concatenate([radii * np.cos(bearings), radii * np.sin(bearings)])
    return (_mixed(key, 0) >> 40) / 2**24, gaussian[:size]


def turned(
    op: Turn, x: NDArray[np.float32], start: int, noise: Noise | None
) -> NDArray[np.float32]:
    """`x` is `[rows, ..., size]`, and its first row is at position `start`."""
    if noise is None or not (dose := noise.doses[op.site]):
        return x
    result = x.reshape(len(x), -1, x.shape[-1]).copy()
    size = x.shape[-1] - op.spared
    for position, row in enumerate(result, start):
        if position < SINK_POSITIONS:
            continue
        for head, vector in enumerate(row[:, :size], op.first_head):
            if np.finfo(np.float32).tiny <= vector @ vector < np.inf:
                share, gaussian = draws(noise.key, position, op.site, head, size)
                vector[:] = _towards(vector.astype(np.float64), gaussian, share * dose)
    return result.reshape(x.shape)


def _towards(
    x: NDArray[np.float64], target: NDArray[np.float64], angle: float
) -> NDArray[np.float64]:
    aside = target - x * (target @ x) / (x @ x)
    if not aside.any():
        return x
    return np.asarray(x * np.cos(angle) + aside * np.sqrt(x @ x / (aside @ aside)) * np.sin(angle))


def _mixed(state: int, value: int) -> int:
    """The output function of the SplitMix64 generator."""
    bits = state + (value + 1) * 0x9E3779B97F4A7C15 & _WORD
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return bits ^ bits >> 31


def _uniforms(stream: int, count: int) -> NDArray[np.float64]:
    """Strictly between 0 and 1. The hash is the finaliser of MurmurHash3."""
    bits = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(stream)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray((((bits ^ bits >> 16) >> 9) + 0.5) / 2**23)
