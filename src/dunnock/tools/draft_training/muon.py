"""Muon: momentum, with each matrix's step made orthogonal.

PyTorch's own always multiplies in bfloat16, which is many times slower on a CPU that lacks it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM, _DECAY = 0.9, 0.05
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 4  # Keller Jordan's coefficients
_LIKE_ADAM = 0.2  # the root mean square of a step, for a rate of 1


class Muon:
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        self._matrices, self._dtype = list(matrices), dtype
        self.momenta = [torch.zeros_like(each) for each in self._matrices]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self.momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = _orthogonal(matrix.grad.lerp_(momentum, _MOMENTUM).to(self._dtype))
            matrix.mul_(1 - rate * _DECAY)
            matrix.sub_(direction, alpha=rate * _LIKE_ADAM * max(matrix.shape) ** 0.5)


def _orthogonal(x: Tensor) -> Tensor:
    """Newton-Schulz iterations take every singular value to about 1."""
    if len(x) > x.shape[1]:
        return _orthogonal(x.T).T
    first, third, fifth = _QUINTIC
    x = x / (x.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x
