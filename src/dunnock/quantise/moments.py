"""What is known of a matrix's inputs, and the error feedback that follows from it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.plan.weights import GROUP, in_whole_blocks, rotate

# Columns share errors only within a section. This bounds memory, and some thousands of tokens
# could not tell how more columns vary together anyway.
_WIDEST_SECTION = 4096
# Each input's own power is overstated by this share, as other texts correlate differently. The
# usual share of the mean power would drown every input but a few huge ones.
_LEAST_DAMPING = 0.25


def sections(columns: int) -> list[slice]:
    width = in_whole_blocks(-(-columns // -(-columns // _WIDEST_SECTION)))
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


class Feedback(NamedTuple):
    """For one section's rotated columns, taken in `order`.

    Errors `e` in the weights cost `sum(costs * (shares @ e) ** 2)`. `shares` is lower triangular
    with ones on its diagonal, so each weight can make up for the errors of those before it.
    """

    order: NDArray[np.intp]  # it keeps each group together
    shares: NDArray[np.float32]  # [columns, columns]
    costs: NDArray[np.float32]  # [columns]


class Moments:
    """The sum of each input's products with every other of its section: GPTQ's Hessian."""

    def __init__(self, columns: int, left_out: tuple[int, ...] = ()) -> None:
        self.tokens = 0
        self.sections = sections(columns)
        self.sums = [np.zeros((each.stop - each.start,) * 2, np.float32) for each in self.sections]
        self._left_out = list(left_out)

    def add(self, inputs: NDArray[np.float32]) -> None:
        """`[tokens, columns]`"""
        if self._left_out:
            inputs = inputs.copy()
            inputs[:, self._left_out] = 0
        self.tokens += len(inputs)
        for section, sums in zip(self.sections, self.sums, strict=True):
            with np.errstate(all="ignore"):  # `feedback` disregards sums that have overflowed
                sums += inputs[:, section].T @ inputs[:, section]

    def feedback(self, section: int) -> Feedback:
        hessian = rotate(rotate(self._damped(self.sums[section])).T)
        # The strongest inputs go first, as they then have the most others to make up for them.
        powers = hessian.diagonal().reshape(-1, GROUP)
        groups = np.argsort(-powers.sum(axis=1), kind="stable")
        within = np.argsort(-powers[groups], axis=1, kind="stable")
        order = (groups[:, None] * GROUP + within).ravel()
        # Factored from the far end, the Hessian gives GPTQ's updates with no inverse (as in LDLQ).
        factor = np.linalg.cholesky(hessian[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
        pivots = factor.diagonal()
        shares = np.ascontiguousarray((factor / pivots).T, np.float32)
        return Feedback(order, shares, (pivots**2).astype(np.float32))

    def _damped(self, sums: NDArray[np.float32]) -> NDArray[np.float64]:
        """Positive definite, and in whole blocks. The fewer the tokens, the less it trusts them."""
        width = len(sums)
        powers = sums.diagonal().astype(np.float64)
        if not (np.isfinite(powers).all() and powers.any()):
            return np.eye(in_whole_blocks(width))
        typical = max(np.median(powers[powers > 0]), powers.max() * 1e-9)
        hessian = np.pad(sums / np.float64(typical), (0, in_whole_blocks(width) - width))
        damping = max(_LEAST_DAMPING, width / self.tokens)
        # An input that was never seen may yet come, so none is free of cost.
        np.fill_diagonal(hessian, hessian.diagonal() * (1 + damping) + damping / 8)
        return np.asarray(hessian)
