"""A running plan's weights, read back from the back end, as its files may be gone or changed."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnock.backends.protocol import Backend
from dunnock.dtypes import BFLOAT16
from dunnock.plan import Floats, Matrix, Plan, lookup, token
from dunnock.plan.passes import with_matrices


def read_back(detached: Plan, backend: Backend) -> Plan:
    """The plan as it was before it was detached, to the bit. All its matrices are floats."""
    readable: dict[Matrix, Matrix] = {}
    for matrix in detached.matrices:
        assert isinstance(matrix, Floats)
        reader = _Reader(matrix, backend)
        edges = itertools.accumulate((part.shape[0] for part in matrix.parts), initial=0)
        readable[matrix] = Floats(tuple(_Part(reader, *each) for each in itertools.pairwise(edges)))
    return with_matrices(detached, readable)


class _Reader:
    """Looks rows up, as if the matrix were an embedding."""

    def __init__(self, matrix: Floats, backend: Backend) -> None:
        plan = Plan({"rows": lookup(matrix, token())})
        self.matrix, self._backend = matrix, backend
        self._program, self._cache = backend.compile(plan), backend.new_cache(plan.layout, 0)

    def read(self, rows: range) -> NDArray[Any]:
        span = list(rows), 0, list[int](), len(rows), 0, 0
        floats = np.asarray(self._backend.run(self._program, self._cache, [span])["rows"])
        if self.matrix.dtype == BFLOAT16:
            return (floats.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        return floats.astype(self.matrix.dtype)


class _Part:
    def __init__(self, reader: _Reader, start: int, stop: int) -> None:
        self._reader, self._rows = reader, range(start, stop)
        self.shape, self.dtype = (stop - start, reader.matrix.shape[1]), reader.matrix.dtype

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        if wanted := self._rows[rows]:
            return self._reader.read(wanted)
        return np.empty((0, self.shape[1]), self.dtype)
