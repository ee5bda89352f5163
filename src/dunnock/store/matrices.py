"""The stored form of each weight format. Matrices are written and read a few rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, assert_never

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import Tensor
from dunnock.dtypes import WEIGHT_DTYPES
from dunnock.errors import shown
from dunnock.plan import Floats, Int8, Matrix, Ternary
from dunnock.plan.weights import Int8Rows, Rows, in_whole_blocks
from dunnock.store.container import Entry, NewerError, entry_of
from dunnock.store.fields import require, tensor_of, typed, whole

T = TypeVar("T")

_CHUNK_WEIGHTS = 1 << 20
_TRITS_PER_BYTE = 5
_PLACES = (3 ** np.arange(_TRITS_PER_BYTE)).astype(np.uint8)
_TRITS = (np.arange(256)[:, None] // _PLACES % 3 - 1).astype(np.int8)  # [byte, 5]


class Entries(dict[str, Entry]):
    """The tensors of a file in the making."""

    def __init__(self) -> None:
        # Each object is kept beside its name, so that no other can take its id.
        self._shared: dict[int, tuple[str, object]] = {}

    def add(self, entry: Entry, owner: object = None) -> str:
        """The tensor's name. The entries of one owner are one tensor."""
        if id(owner) in self._shared:
            return self._shared[id(owner)][0]
        name = str(len(self))
        self[name] = entry
        if owner is not None:
            self._shared[id(owner)] = name, owner
        return name

    def add_array(self, array: NDArray[np.float32]) -> str:
        return self.add(entry_of(np.asarray(array, np.float32)), array)


def _chunks(read: Callable[[int, int], T], shape: tuple[int, ...]) -> Iterator[T]:
    rows, columns = shape
    step = max(1, _CHUNK_WEIGHTS // columns)
    return (read(start, min(start + step, rows)) for start in range(0, rows, step))


def write_matrix(matrix: Matrix, entries: Entries) -> dict[str, object]:
    match matrix:
        case Floats():
            parts = [entries.add(_floats(part), part) for part in matrix.parts]
            return {"format": "floats", "parts": parts}
        case Int8():
            return _write_int8(matrix, entries)
        case Ternary():
            rows, columns = matrix.shape
            packed = map(_in_base_3, _chunks(matrix.read, matrix.shape))
            shape = rows, -(-columns // _TRITS_PER_BYTE)
            return {
                "format": "ternary",
                "columns": columns,
                "scale": float(matrix.scale),
                "trits": entries.add(Entry(np.dtype(np.uint8), shape, packed)),
            }
        case _:
            assert_never(matrix)


def _floats(part: Rows) -> Entry:
    return Entry(part.dtype, part.shape, _chunks(lambda a, b: part[a:b], part.shape))


def _in_base_3(trits: NDArray[np.int8]) -> NDArray[np.uint8]:
    digits = np.pad(trits + 1, [(0, 0), (0, -trits.shape[1] % _TRITS_PER_BYTE)]).view(np.uint8)
    return digits.reshape(len(trits), -1, _TRITS_PER_BYTE) @ _PLACES


def _write_int8(matrix: Int8, entries: Entries) -> dict[str, object]:
    """A read rounds its rows, so the small tensors are gathered while the codes are written."""
    scales: list[NDArray[Any]] = []
    kept: list[NDArray[Any]] = []

    def codes() -> Iterator[NDArray[np.int8]]:
        for chunk in _chunks(matrix.read, matrix.shape):
            scales.append(chunk.scales)
            kept.append(chunk.kept)
            yield chunk.codes

    rows, columns = matrix.shape
    return {
        "format": "int8",
        "columns": columns,
        "kept_columns": matrix.kept_columns,
        "codes": entries.add(Entry(np.dtype(np.int8), (rows, in_whole_blocks(columns)), codes())),
        "scales": entries.add(Entry(np.dtype(np.float32), (rows,), scales)),
        "kept": entries.add(Entry(matrix.kept_dtype, (rows, len(matrix.kept_columns)), kept)),
    }


def read_matrix(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    readers = {"floats": _read_floats, "int8": _read_int8, "ternary": _read_ternary}
    if (name := typed(record["format"], str)) not in readers:
        raise NewerError(f"the weight format {shown(name)}")
    matrix = readers[name](record, tensors)
    require(min(matrix.shape) > 0, "a matrix is empty")
    return matrix


def _read_floats(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    parts = [tensors[name] for name in typed(record["parts"], list)]
    first = tensor_of(parts[0], WEIGHT_DTYPES, (None, None))
    return Floats(tuple(tensor_of(part, [first.dtype], (None, first.shape[1])) for part in parts))


def _read_int8(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    columns = whole(record["columns"])
    kept_columns = tuple(whole(each, 0, columns) for each in typed(record["kept_columns"], list))
    require(len(set(kept_columns)) == len(kept_columns), "a matrix keeps a column twice")
    codes = tensor_of(tensors[record["codes"]], [np.int8], (None, in_whole_blocks(columns)))
    rows = codes.shape[0]
    scales = tensor_of(tensors[record["scales"]], [np.float32], (rows,))
    kept = tensor_of(tensors[record["kept"]], WEIGHT_DTYPES, (rows, len(kept_columns)))

    def read(start: int, stop: int) -> Int8Rows:
        return Int8Rows(codes[start:stop], scales[start:stop], kept[start:stop])

    return Int8((rows, columns), read, kept_columns, kept.dtype)


def _read_ternary(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    columns = whole(record["columns"])
    width = -(-columns // _TRITS_PER_BYTE)
    packed = tensor_of(tensors[record["trits"]], [np.uint8], (None, width))

    def read(start: int, stop: int) -> NDArray[np.int8]:
        trits = _TRITS.take(packed[start:stop], axis=0).reshape(-1, width * _TRITS_PER_BYTE)
        return np.ascontiguousarray(trits[:, :columns])

    return Ternary((packed.shape[0], columns), read, typed(record["scale"], float))
