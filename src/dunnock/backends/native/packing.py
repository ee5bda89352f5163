"""A plan's matrices into the kernels' panels, a few rows at a time."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dunnock import _native
from dunnock.dtypes import name_of
from dunnock.errors import DunnockError
from dunnock.notices import Progress
from dunnock.plan import Floats, Matrix, Ternary
from dunnock.plan.weights import Int4Rows, format_name, in_whole_blocks

_CHUNK_WEIGHTS = 1 << 20
_MOST_COLUMNS = 1 << 17

_Fill = Callable[[int, int], None]


def format_of(matrix: Matrix) -> _native.Format:
    return _native.Format[format_name(matrix)]


def pack_all(
    matrices: Sequence[Matrix], runner: _native.Runner, threads: int
) -> dict[Matrix, _native.Matrix]:
    packed = {}
    chunks = []
    for matrix in matrices:
        rows, columns = matrix.shape
        if columns > _MOST_COLUMNS:
            raise DunnockError(
                f"This model has a matrix with {columns:,} inputs; the limit is {_MOST_COLUMNS:,}."
            )
        packed[matrix], fill = _allocate(matrix, runner)
        size = max(1, _CHUNK_WEIGHTS // columns // _native.WIDEST_PANEL) * _native.WIDEST_PANEL
        for start in range(0, rows, size):
            chunks.append(functools.partial(fill, start, min(start + size, rows)))

    # Reading, rounding and packing all release the GIL.
    with ThreadPoolExecutor(threads) as pool, Progress("Loading weights", len(chunks)) as progress:
        for done, _ in enumerate(pool.map(lambda chunk: chunk(), chunks)):
            progress.reach(done)
    return packed


def _allocate(matrix: Matrix, runner: _native.Runner) -> tuple[_native.Matrix, _Fill]:
    """An empty native matrix, and a function that fills a range of its rows."""
    rows, columns = matrix.shape
    if isinstance(matrix, Floats):
        floats = _native.Matrix(runner, format_of(matrix), rows, columns)
        return floats, lambda start, stop: floats.pack(
            start, matrix.read(start, stop).view(np.uint8)
        )

    if isinstance(matrix, Ternary):
        trits = _native.Matrix(runner, format_of(matrix), rows, columns)

        def fill_trits(start: int, stop: int) -> None:
            padded = np.zeros((stop - start, in_whole_blocks(columns)), np.int8)
            padded[:, :columns] = matrix.read(start, stop)
            trits.pack(
                start, padded.view(np.uint8), np.full(stop - start, matrix.scale, np.float32)
            )

        return trits, fill_trits

    kept = None
    if matrix.kept_columns:
        kept_format = _native.Format[name_of(matrix.kept_dtype)]
        kept = _native.Matrix(runner, kept_format, rows, len(matrix.kept_columns))
    codes = _native.Matrix(runner, format_of(matrix), rows, columns, kept, matrix.kept_columns)

    def fill(start: int, stop: int) -> None:
        chunk = matrix.read(start, stop)
        if isinstance(chunk, Int4Rows):
            given = np.hstack([chunk.nibbles, chunk.multipliers.view(np.uint8)])
        else:
            given = chunk.codes.view(np.uint8)
        codes.pack(start, given, chunk.scales)
        if kept:
            kept.pack(start, chunk.kept.view(np.uint8))

    return codes, fill
