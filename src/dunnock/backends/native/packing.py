"""A plan's matrices into the kernels' panels or plain tables, a few rows at a time."""

import functools
import math
import weakref
from collections.abc import Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dunnock import _native
from dunnock.dtypes import name_of
from dunnock.errors import DunnockError
from dunnock.notices import Progress
from dunnock.plan import Floats, Matrix, Plan, Ternary, ops
from dunnock.plan.weights import Int4Rows, format_name, in_whole_blocks

_CHUNK_WEIGHTS = 1 << 20
_MOST_COLUMNS = 1 << 17
# bfloat16 is held in 12 bits (native/kernels/compact.h) only where memory is surely the limit:
# with wide vectors to expand it, and in a model too large for the CPU's caches.
_COMPACTING_SETS = ("avx",)
_LEAST_WEIGHTS_TO_COMPACT = 32 << 20
_LEAST_COMPACT_COLUMNS = 128

_Fill = Callable[[int, int], None]


def format_of(matrix: Matrix) -> _native.Format:
    return _native.Format[format_name(matrix)]


class Packed:
    """The native form of each matrix, for as long as any plan holds that matrix."""

    def __init__(self, runner: _native.Runner, isa: _native.Isa, threads: int) -> None:
        self.panels: MutableMapping[Matrix, _native.Matrix] = weakref.WeakKeyDictionary()
        self.tables: MutableMapping[Matrix, _native.Table] = weakref.WeakKeyDictionary()
        self._runner, self._threads = runner, threads
        self._can_compact = isa.name.startswith(_COMPACTING_SETS)

    def add(self, plan: Plan) -> None:
        """Whatever it lacks. A lookup shares the form that a product or a second pass needs."""
        # Products first and in order of use, so that a step reads memory from end to end.
        in_panels: dict[Matrix, None] = {}
        in_tables: dict[Floats, None] = {}
        for value in sorted(plan.nested_values, key=lambda each: isinstance(each.op, ops.Lookup)):
            match op := value.op:
                case ops.Head(matrix=rough, exact=Floats() as exact):
                    in_panels[rough] = in_tables[exact] = None
                case ops.Lookup(Floats() as table):
                    if table not in in_panels and table not in self.panels:
                        in_tables[table] = None
                case _:
                    in_panels |= dict.fromkeys(ops.matrices_of(op))
        for matrix in (*in_panels, *in_tables):
            if (columns := matrix.shape[1]) > _MOST_COLUMNS:
                raise DunnockError(
                    f"This model has a matrix with {columns:,} inputs; the limit is "
                    f"{_MOST_COLUMNS:,}."
                )
        is_large = sum(math.prod(m.shape) for m in in_panels) >= _LEAST_WEIGHTS_TO_COMPACT
        panels = {
            m: _new_panels(m, self._runner, self._can_compact and is_large and _shrinks(m))
            for m in in_panels
            if m not in self.panels
        }
        tables = {m: _new_table(m, self._runner) for m in in_tables if m not in self.tables}
        self._fill([(m, fill) for m, (_, fill) in (*panels.items(), *tables.items())])
        self.panels.update((matrix, packed) for matrix, (packed, _) in panels.items())
        self.tables.update((matrix, table) for matrix, (table, _) in tables.items())

    def share(self, matrix: Matrix, twin: Matrix) -> None:
        if matrix in self.panels:
            self.panels[twin] = self.panels[matrix]
        if matrix in self.tables:
            self.tables[twin] = self.tables[matrix]

    def _fill(self, fills: list[tuple[Matrix, _Fill]]) -> None:
        chunks = []
        for matrix, fill in fills:
            rows, columns = matrix.shape
            size = max(1, _CHUNK_WEIGHTS // columns // _native.WIDEST_PANEL) * _native.WIDEST_PANEL
            for start in range(0, rows, size):
                chunks.append(functools.partial(fill, start, min(start + size, rows)))
        # Reading, rounding and packing all release the GIL.
        with (
            ThreadPoolExecutor(self._threads) as pool,
            Progress("Loading weights", len(chunks)) as progress,
        ):
            for done, _ in enumerate(pool.map(lambda chunk: chunk(), chunks)):
                progress.reach(done)


def _shrinks(matrix: Matrix) -> bool:
    """Whether it is worth holding in 12 bits. Zeros do not fit in those, so a pruned one is not."""
    rows, columns = matrix.shape
    if format_name(matrix) != "bfloat16" or columns < _LEAST_COMPACT_COLUMNS or columns % 4:
        return False
    assert isinstance(matrix, Floats)
    magnitudes = matrix.read(0, min(rows, 4)).view(np.uint16) << 1
    return bool(np.count_nonzero(magnitudes) >= 0.99 * magnitudes.size)


def _new_table(matrix: Floats, runner: _native.Runner) -> tuple[_native.Table, _Fill]:
    table = _native.Table(runner, format_of(matrix), *matrix.shape)
    return table, lambda start, stop: table.fill(start, matrix.read(start, stop).view(np.uint8))


def _new_panels(
    matrix: Matrix, runner: _native.Runner, compact: bool
) -> tuple[_native.Matrix, _Fill]:
    """An empty native matrix, and a function that fills a range of its rows."""
    rows, columns = matrix.shape
    if isinstance(matrix, Floats):
        floats = _native.Matrix(runner, format_of(matrix), rows, columns, compact=compact)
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
