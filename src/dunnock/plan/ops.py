"""The ops of a plan. Each holds its settings and weights; its operands are on its `Value`.

Shapes here leave out the leading axis of rows, which every value has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnock.plan.functions import FUNCTIONS
from dunnock.plan.weights import Floats, Matrix

if TYPE_CHECKING:
    from dunnock.plan.graph import Plan

Vector = NDArray[np.float32]

RESCORED = 256  # logits of each row that a head with exact weights computes again


@dataclass(frozen=True, eq=False)
class Input:
    """The row's token or position, an integer of shape []."""

    name: Literal["token", "position"]


@dataclass(frozen=True, eq=False)
class Given:
    """Floats that come with the row's token, as a model's hidden state does for a draft head.

    A plan has at most one.
    """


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
    """The linear that scores the vocabulary. Quantisation treats it with more care.

    With `exact`, the weights of which `matrix` is a rough copy, it takes a second pass. Each row's
    best `RESCORED` logits, ties going to the lower id, are computed again from those weights and
    the unrounded input. If the step says which tokens a row allows, so are the best of those.
    """

    exact: Floats | None = None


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
    """An elementwise program over operands that broadcast. Its last result is the value.

    Only `to_float` takes an integer, and only `to_int` gives one.
    """

    program: tuple[Instruction, ...]

    def evaluate(self, operands: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        values = list(operands)
        for function, arguments in self.program:
            values.append(FUNCTIONS[function](*(values[index] for index in arguments)))
        return values[-1]


@dataclass(frozen=True, eq=False)
class Reduce:
    """(x) without its last axis."""

    function: Literal["sum", "max", "min"]


@dataclass(frozen=True, eq=False)
class MatMul:
    """(a [batch, m, k], b [batch, k, n]) to [batch, m, n]. If transposed, b is [batch, n, k]."""

    transposed: bool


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
    """(x [heads, size], cos [pairs], sin [pairs]): turns the first `pairs` pairs of each head."""

    adjacent: bool

    def partners(self, pairs: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The indices of each pair's first element, and of its second."""
        each = np.arange(pairs)
        return (2 * each, 2 * each + 1) if self.adjacent else (each, each + pairs)


@dataclass(frozen=True, eq=False)
class Turn:
    """(x [..., size]): turns each vector in a random direction, and keeps its length.

    The angle is uniform, up to the dose that the row's noise has for `site`. Vectors are numbered
    from `first_head`, and each number draws its own. The last `spared` elements of each stay out.
    Only `perturb` makes this op, and no file holds it.
    """

    site: int
    first_head: int = 0
    spared: int = 0


@dataclass(frozen=True, eq=False)
class Scoring:
    """How an attention weighs its keys, where that is not just a softmax of scaled products.

    The last `terms` elements of each query and key stay out of their product. The map's operands
    are the scaled product, the query's terms, the key's terms, and one entry of each table. Its
    result goes through a softmax over the visible keys, or else is the weight itself.

    A table is by distance, `[heads or 1, distances]`, and its last entry holds for all greater
    ones; or by both positions, `[heads or 1, queries, keys]`, which limits the context.

    A sink is the score of one more key in the softmax, which has no value.
    """

    map: Map
    terms: int = 0
    tables: tuple[NDArray[np.float32], ...] = ()
    softmax: bool = True
    sinks: Vector | None = None  # [heads]


@dataclass(frozen=True, eq=False)
class Attention:
    """(q [heads, d], k [groups, d], v [groups, e]) to [heads, e], through a cache channel.

    With a window, a row sees that many of the latest positions, its own included.
    """

    channel: int
    scale: float
    window: int | None = None
    scoring: Scoring | None = None


@dataclass(frozen=True, eq=False)
class Shift:
    """(x) as it was `distance` positions back, through a cache channel.

    Before the start of the text it is 0, or -1 if it is an integer. Shifts of one value may share
    a channel.
    """

    channel: int
    distance: int


@dataclass(frozen=True, eq=False)
class Scan:
    """(operands...) to the body's output `result`, with state carried from row to row.

    The body reads the operands and the state through ports, and its flat output `state` is what
    the next position reads. The state starts as zeros. A body holds no input, attention, shift or
    scan. Each scan of a plan has a `state` number of its own, counted from 0.
    """

    body: "Plan"
    state: int


@dataclass(frozen=True, eq=False)
class Port:
    """Within a scan's body: the state if `number` is 0, and else operand `number - 1`. Floats."""

    number: int


@dataclass(frozen=True, eq=False)
class Reshape:
    """(x) in the value's shape."""


@dataclass(frozen=True, eq=False)
class Take:
    """These elements of (x), flattened, in the value's shape."""

    indices: range | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Concat:
    """(floats...) flattened and put end to end, in the value's shape."""


@dataclass(frozen=True, eq=False)
class Pick:
    """(x, integers) to those elements of x, flattened, in the shape of the integers."""


Op = (
    Input
    | Given
    | Constant
    | Lookup
    | Linear
    | Experts
    | Map
    | Reduce
    | MatMul
    | Norm
    | Softmax
    | TopK
    | Hash
    | Rope
    | Turn
    | Attention
    | Shift
    | Scan
    | Port
    | Reshape
    | Take
    | Concat
    | Pick
)

NotInBodies = Input | Given | Attention | Shift | Scan


def matrices_of(op: Op) -> tuple[Matrix, ...]:
    if isinstance(op, Experts):
        return op.matrices
    if isinstance(op, Head) and op.exact:
        return op.matrix, op.exact
    return (op.matrix,) if isinstance(op, Linear | Lookup) else ()
