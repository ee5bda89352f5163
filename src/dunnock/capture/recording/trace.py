"""The record of a run: nodes that are computed at each position, and what they read.

Every number that depends on the tokens is a column of some node, at some position. An operand
says, position by position, which columns it reads and from how far back. Nothing is generalised
here: each row is written down as it happened.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import xxhash

from dunnock.capture.recording.labels import CONSTANT, REFUSED, Array, Labels, compressed
from dunnock.capture.refusal import Refusal, Site, call_path, irregular, leak
from dunnock.plan import Value

if TYPE_CHECKING:
    from dunnock.capture.building.builder import Builder

Build = Callable[["Builder", list[Value]], Value]

_MOST_PIECES = 130  # of one op's operand: a convolution has one for each tap


@dataclass
class Piece:
    """An operand at some positions, at all of which it reads in the same way."""

    positions: list[int]
    columns: Array  # [size], and -1 where the element is constant
    back: Array  # [size]
    values: Array | None  # [positions or 1, size], if there are constant elements


@dataclass(eq=False)
class Operand:
    shape: tuple[int, ...]
    pieces: list[Piece] = field(default_factory=list)
    largest: float = 0.0  # the magnitude that it reached in the run, if attention reads it

    def add(self, positions: Array, column: Array, position: Array, values: Array | None) -> None:
        """The arrays broadcast to `[positions, *shape]`."""
        back = positions.reshape(-1, *(1,) * len(self.shape)) - position
        if back.min() < 0:
            raise leak()
        if values is not None:
            is_constant = position == CONSTANT
            column, back = np.where(is_constant, CONSTANT, column), np.where(is_constant, 0, back)
        column, back = self._flat(compressed(column, (0,))), self._flat(compressed(back, (0,)))
        changes = np.zeros(len(positions) - 1, bool)
        for array in (column, back):
            if len(array) > 1:
                changes |= (array[1:] != array[:-1]).any(axis=1)
        starts = [0, *(np.flatnonzero(changes) + 1)]
        if len(starts) > _MOST_PIECES:
            raise irregular()
        for start, stop in zip(starts, [*starts[1:], len(positions)], strict=True):
            columns, own = column[start % len(column)].copy(), None
            if values is not None and columns.min() == CONSTANT:
                rows = self._flat(values[start:stop] if len(values) > 1 else values)
                own = compressed(np.where(columns == CONSTANT, rows, np.float32(0)), (0,))
            self._append(
                Piece(positions[start:stop].tolist(), columns, back[start % len(back)].copy(), own)
            )

    def _flat(self, array: Array) -> Array:
        return np.broadcast_to(array, (len(array), *self.shape)).reshape(len(array), -1)

    def _append(self, piece: Piece) -> None:
        last = self.pieces[-1] if self.pieces else None
        if (
            last is not None
            and last.positions[-1] < piece.positions[0]
            and np.array_equal(last.columns, piece.columns)
            and np.array_equal(last.back, piece.back)
            and (last.values is None or np.array_equal(last.values[:1], piece.values))  # type: ignore[arg-type]
            and (last.values is None or len(last.values) == 1)
        ):
            last.positions += piece.positions
        else:
            self.pieces.append(piece)


@dataclass(eq=False)
class Node:
    site: Site
    first: int  # its first column
    size: int
    operands: list[Operand]
    build: Build
    attends: bool = False
    formula: Any = None  # of a node whose columns each belong to a pair of positions
    summed: Any = None  # the formula that it is the sum of, over the keys


class Routing(NamedTuple):
    experts: int
    k: int


class Trace:
    def __init__(self, length: int, lasting: set[int], *, once_per_token: bool) -> None:
        """`lasting` holds the addresses of the storages that never change."""
        self.length = length
        self.nodes: list[Node] = []
        self.site = Site("", "", 0)  # of the op in hand
        self.repeats = 0  # how often a loop over positions has come back to a node
        self.routing: Routing | None = None  # the latest top-k
        self.once_per_token = once_per_token
        self.compared: set[int] = set()  # what whole numbers were compared with: perhaps tokens
        self.logits = Operand(())
        self.refusal: Refusal | None = None  # one that holds whatever the logits depend on
        self._lasting = lasting
        self._firsts: list[int] = []
        self._refusals: list[Refusal] = []
        self._tallies: set[int] = set()
        self._visits: Counter[Hashable] = Counter()
        self._looped: dict[Hashable, Node] = {}
        self._arrays: dict[Hashable, Array] = {}

    def spans_text(self, positions: int) -> bool:
        """Whether that many distinct positions are the text, and not one position's window."""
        return 2 * positions > self.length

    def add_node(self, size: int, operands: list[Operand], build: Build) -> Node:
        first = self.nodes[-1].first + self.nodes[-1].size if self.nodes else 0
        self.nodes.append(Node(self.site, first, size, operands, build))
        self._firsts.append(first)
        return self.nodes[-1]

    def node_in_loop(self, position: int, signature: Hashable, new: Callable[[], Node]) -> Node:
        """The node that the same line of code has made at other positions, or a new one."""
        place = call_path(), signature
        self._visits[place, position] += 1
        key = place, self._visits[place, position]
        if key in self._looped:
            self.repeats += 1
        else:
            self._looped[key] = new()
        return self._looped[key]

    def node_of(self, column: int) -> Node:
        return self.nodes[bisect.bisect_right(self._firsts, column) - 1]

    def nodes_of(self, columns: Array) -> list[tuple[Node, Array]]:
        """Each node that has some of these columns, and a mask of which."""
        found, left = [], columns >= 0
        while left.any():
            node = self.node_of(columns[left.argmax()])
            own = (columns >= node.first) & (columns < node.first + node.size)
            found.append((node, own))
            left = left & ~own
        return found

    def mark(self, refusal: Refusal) -> int:
        """A position that stands for the refusal, which counts only if it reaches the logits."""
        self._refusals.append(refusal.at(self.site))
        return REFUSED + len(self._refusals) - 1

    def mark_tally(self) -> int:
        mark = self.mark(Refusal("counts over all positions, later ones included", leak=True))
        self._tallies.add(mark)
        return mark

    def is_tally(self, labels: Labels) -> bool:
        marks = set(np.unique(labels.position).tolist()) - {CONSTANT}
        return bool(marks) and marks <= self._tallies

    def require_unmarked(self, *labels: Labels) -> None:
        for each in labels:
            if refusal := self.refusal_in(each.position):
                raise refusal

    def refusal_in(self, position: Array) -> Refusal | None:
        marks = position[position >= REFUSED]
        return self._refusals[marks.min() - REFUSED] if marks.size else None

    def constant(self, tensor: torch.Tensor) -> Array:
        floats = tensor.detach().float()
        return self.interned(floats.numpy(), floats.untyped_storage().data_ptr())

    def interned(self, array: Array, storage: int | None = None) -> Array:
        """One array for all that are equal. A view of a lasting storage is not copied."""
        lasts = storage in self._lasting
        place = array.ctypes.data, array.shape, array.strides
        if lasts and place in self._arrays:
            return self._arrays[place]
        content = array.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(array).data)
        if content not in self._arrays:
            self._arrays[content] = array if lasts else array.copy()
        if lasts:
            self._arrays[place] = self._arrays[content]
        return self._arrays[content]
