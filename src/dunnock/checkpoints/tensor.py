"""Tensors that stay in their file until their rows are asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import to_float32


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _read_rows: Callable[[int, int], NDArray[Any]]  # from a start to a stop along the first axis
    ternary_scale: float | None = None  # if set, the elements are -1, 0 and 1 times this
    transpose_of: "Tensor | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        return self._read_rows(start, stop)

    def read(self) -> NDArray[Any]:
        return self._read_rows(0, self.shape[0] if self.shape else 1).reshape(self.shape)

    def first_rows(self, count: int) -> "Tensor":
        return Tensor((count, *self.shape[1:]), self.dtype, self._read_rows)

    def item(self, index: int) -> "Tensor":
        """One entry of the first axis."""

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            return self._read_rows(index, index + 1)[0, start:stop]

        return Tensor(self.shape[1:], self.dtype, read_rows)

    def transposed(self) -> "Tensor":
        """Of a matrix. Any of its rows costs a read of the whole."""
        shape = self.shape[::-1]
        return Tensor(shape, self.dtype, lambda a, b: self.read().T[a:b], transpose_of=self)

    def in_float32(self) -> "Tensor":
        def read_rows(start: int, stop: int) -> NDArray[np.float32]:
            with np.errstate(all="ignore"):  # what is not finite is reported at the logits
                return to_float32(self._read_rows(start, stop))

        return Tensor(self.shape, np.dtype(np.float32), read_rows)


def in_file(file: WeightFile, offset: int, dtype: DTypeLike, shape: tuple[int, ...]) -> Tensor:
    """A tensor stored in row-major order, from this byte on."""
    element = np.dtype(dtype)
    row_bytes = math.prod(shape[1:]) * element.itemsize

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        content = file.read(offset + start * row_bytes, (stop - start) * row_bytes)
        return content.view(element).reshape(stop - start, *shape[1:])

    return Tensor(shape, element, read_rows)
