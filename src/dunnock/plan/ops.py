"""The ops of a plan. Each holds its settings and weights; its operands are on its `Value`.

Shapes here leave out the leading axis of rows, which every value has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.plan.functions import FUNCTIONS
from dunnock.plan.weights import Matrix

Vector = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Input:
    """The row's token or position, an integer of shape []."""

    name: Literal["token", "position"]


@dataclass(frozen=True, eq=False)
class Constant:
    """The same in every row."""

    array: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Lookup:
    """(index []) to that row of the matrix."""

    matrix: Matrix


@dataclass(frozen=True, eq=False)
class Linear:
    """(x [columns]) to `matrix @ x + bias`."""

    matrix: Matrix
    bias: Vector | None = None


@dataclass(frozen=True, eq=False)
class Head(Linear):
    """The linear that scores the vocabulary. Quantisation treats it with more care."""


@dataclass(frozen=True, eq=False)
class Experts:
    """(x [columns] or [k, columns], choices [k]) to [k, rows]: each chosen matrix's product."""

    matrices: tuple[Matrix, ...]
    biases: NDArray[np.float32] | None = None  # [experts, rows]


class Instruction(NamedTuple):
    function: str  # a key of FUNCTIONS
    arguments: tuple[int, ...]  # the operands are numbered first, and then earlier results


@dataclass(frozen=True, eq=False)
class Map:
    """An elementwise program over operands that broadcast. Its last result is the value."""

    program: tuple[Instruction, ...]

    def evaluate(self, operands: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        values = list(operands)
        for function, arguments in self.program:
            values.append(FUNCTIONS[function](*(values[index] for index in arguments)))
        return values[-1]


@dataclass(frozen=True, eq=False)
class Norm:
    """(x) normalised over its last axis: LayerNorm if centred, else RMSNorm."""

    centred: bool
    epsilon: float
    gain: Vector | None = None
    bias: Vector | None = None


@dataclass(frozen=True, eq=False)
class Softmax:
    """(x) over its last axis."""


@dataclass(frozen=True, eq=False)
class TopK:
    """(x [n]) to its largest values, or their integer indices, best first."""

    indices: bool


@dataclass(frozen=True, eq=False)
class Hash:
    """(integers []...) to the exclusive or of each times its multiplier, modulo `modulus`.

    If any is negative, as before the start of a text, the result is `modulus` itself.
    """

    multipliers: tuple[int, ...]
    modulus: int


@dataclass(frozen=True, eq=False)
class Rope:
    """(x [heads, size], cos [pairs], sin [pairs]): turns the first `pairs` pairs of each head.

    Pair i is (2i, 2i + 1) if adjacent, and (i, i + pairs) if not.
    """

    adjacent: bool


@dataclass(frozen=True, eq=False)
class Attention:
    """(q [heads, d], k [groups, d], v [groups, e]) to [heads, e], through a cache channel.

    With a window, a row sees that many of the latest positions, its own included.
    """

    channel: int
    scale: float
    window: int | None = None


@dataclass(frozen=True, eq=False)
class Shift:
    """(x) as it was `distance` positions back, through a cache channel.

    Before the start of the text it is 0, or -1 if it is an integer.
    """

    channel: int
    distance: int


@dataclass(frozen=True, eq=False)
class Reshape:
    """(x) in the value's shape."""


@dataclass(frozen=True, eq=False)
class Take:
    """These elements of (x), flattened, in the value's shape."""

    indices: range | tuple[int, ...]


Op = (
    Input
    | Constant
    | Lookup
    | Linear
    | Experts
    | Map
    | Norm
    | Softmax
    | TopK
    | Hash
    | Rope
    | Attention
    | Shift
    | Reshape
    | Take
)


def matrices_of(op: Op) -> tuple[Matrix, ...]:
    if isinstance(op, Experts):
        return op.matrices
    return (op.matrix,) if isinstance(op, Linear | Lookup) else ()
