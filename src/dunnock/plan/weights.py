"""Weight matrices, in each format that a plan can hold.

A matrix is `[rows, columns]`, that is `[outputs, inputs]`. It is read a few rows at a time, when a
back end packs it, so that loading never holds a second copy of a model.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from dunnock.dtypes import name_of

ROTATION_BLOCK = 64
GROUP = 32  # 4-bit weights that share a scale
MOST_INT4_COLUMNS = 1 << 14  # past this, a row's sum could overflow 32 bits
_SIGN_FLIPS = 0x6A09E667F3BCC908  # as in native/kernels/rounding.h


class Rows(Protocol):
    """A two-dimensional array, or anything that can be sliced into one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True, eq=False)
class Floats:
    """Weights as stored: parts of one float type, one below the other."""

    parts: tuple[Rows, ...]

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32, float16 or bfloat16."""
        return self.parts[0].dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        pieces = []
        for part in self.parts:
            if start < part.shape[0] and stop > 0:
                pieces.append(part[max(start, 0) : stop])
            start, stop = start - part.shape[0], stop - part.shape[0]
        return np.ascontiguousarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))


class Int8Rows(NamedTuple):
    codes: NDArray[np.int8]  # [rows, columns in whole rotation blocks]
    scales: NDArray[np.float32]  # [rows]
    kept: NDArray[Any]  # [rows, kept columns]


@dataclass(frozen=True, eq=False)
class Int8:
    """Rotated 8-bit weights: a row is `unrotate(codes * scale)`, plus its kept columns.

    A product rotates its input likewise and rounds it to at least 8 bits, with one scale per
    token. Kept columns are multiplied in float and left out of that rounding, where their huge
    inputs would crush all others.
    """

    shape: tuple[int, int]
    read: Callable[[int, int], Int8Rows]
    kept_columns: tuple[int, ...] = ()
    kept_dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009


class Int4Rows(NamedTuple):
    # [rows, half the columns in whole rotation blocks]. Each holds two codes plus 8, the earlier
    # one in its low half.
    nibbles: NDArray[np.uint8]
    multipliers: NDArray[np.int8]  # [rows, groups], from -127 to 127
    scales: NDArray[np.float32]  # [rows]
    kept: NDArray[Any]  # [rows, kept columns]

    @property
    def codes(self) -> NDArray[np.int16]:
        """Each times its group's multiplier, so that they stand where `Int8Rows.codes` do."""
        unsigned = np.stack([self.nibbles & 15, self.nibbles >> 4], axis=2)
        codes = unsigned.reshape(len(unsigned), -1).astype(np.int16) - 8
        return np.asarray(codes * self.multipliers.repeat(GROUP, axis=1))


@dataclass(frozen=True, eq=False)
class Int4:
    """As `Int8`, but a weight is a code from -8 to 7, times its group's multiplier, times `scale`.

    Whole multipliers keep a row's sum an integer. A product rounds its input to 8 bits, with one
    scale per token.
    """

    shape: tuple[int, int]
    read: Callable[[int, int], Int4Rows]
    kept_columns: tuple[int, ...] = ()
    kept_dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009


@dataclass(frozen=True, eq=False)
class Ternary:
    """BitNet's weights: `scale` times -1, 0 or 1, which `read` gives as int8.

    A product rounds its input as training did: the largest magnitude of each token, or 1e-5 if
    that is more, becomes 127.
    """

    shape: tuple[int, int]
    read: Callable[[int, int], NDArray[np.int8]]
    scale: float


Matrix = Floats | Int8 | Int4 | Ternary


def format_name(matrix: Matrix) -> str:
    return name_of(matrix.dtype) if isinstance(matrix, Floats) else type(matrix).__name__.lower()


def _gone(*_: object) -> NoReturn:
    raise ValueError("only the back end that packed this matrix has its weights")


@dataclass(frozen=True, slots=True)
class _GoneRows:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, rows: slice, /) -> NoReturn:
        _gone()


def hollow(matrix: Matrix) -> Matrix:
    """Its shape and format alone. It cannot be read, and so keeps no file or module alive."""
    if isinstance(matrix, Floats):
        return Floats(tuple(_GoneRows(part.shape, part.dtype) for part in matrix.parts))
    if isinstance(matrix, Ternary):
        return Ternary(matrix.shape, _gone, matrix.scale)
    return type(matrix)(matrix.shape, _gone, matrix.kept_columns, matrix.kept_dtype)


def in_whole_blocks(columns: int) -> int:
    return -(-columns // ROTATION_BLOCK) * ROTATION_BLOCK


@functools.cache
def _rotation() -> NDArray[np.float32]:
    """Fixed sign flips, then a Hadamard matrix: an orthogonal map that spreads outliers."""
    indices = range(ROTATION_BLOCK)
    odd = [[(i & j).bit_count() + (_SIGN_FLIPS >> i) & 1 for j in indices] for i in indices]
    return np.where(odd, -0.125, 0.125).astype(np.float32)


def rotate(rows: NDArray[Any]) -> NDArray[Any]:
    """`[n, columns]` to `[n, columns in whole blocks]`."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % ROTATION_BLOCK)])
    return np.reshape(padded.reshape(-1, ROTATION_BLOCK) @ _rotation(), padded.shape)


def unrotate(rows: NDArray[np.float32], columns: int) -> NDArray[np.float32]:
    return (rows.reshape(-1, ROTATION_BLOCK) @ _rotation().T).reshape(rows.shape)[:, :columns]
