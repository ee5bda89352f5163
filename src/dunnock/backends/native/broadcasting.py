"""A map's operands, in the terms of the kernel that stretches them."""

import itertools
import math

Stretch = tuple[int, int, int]
"""`(cycles, block, repeat)`, as `Spread` in `native/kernels/kernels.h` describes."""

UNSTRETCHED: Stretch = (1, 1, 1)


def stretch_of(shape: tuple[int, ...], target: tuple[int, ...]) -> Stretch | None:
    """How `shape` broadcasts to `target`, or None if that alternates too often for the kernel."""
    padded = (1,) * (len(target) - len(shape)) + shape
    if len(shape) > len(target) or any(
        own not in (1, n) for own, n in zip(padded, target, strict=True)
    ):
        raise ValueError(f"{shape} does not broadcast to {target}")
    # From the last axis back, runs of axes that the operand lacks and has, in turn.
    axes = [(own > 1, length) for own, length in zip(padded, target, strict=True) if length > 1]
    runs = [
        math.prod(length for _, length in run)
        for _, run in itertools.groupby([(False, 1), *axes[::-1]], lambda axis: axis[0])
    ]
    if len(runs) > 5:
        return None
    repeat, block, cycles, *_ = (*runs, 1, 1)
    # With no further block, starting again is the same as cycling, and shows the short period.
    return (cycles if len(runs) > 3 else 1), block, repeat
