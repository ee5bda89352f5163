"""The stored form of each weight format. Matrices are written and read a few rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, assert_never

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import Tensor
from dunnock.dtypes import WEIGHT_DTYPES
from dunnock.errors import shown
from dunnock.plan import Floats, Int4, Int8, Matrix, Ternary
from dunnock.plan.weights import (
    GROUP,
    MOST_INT4_COLUMNS,
    Int4Rows,
    Int8Rows,
    Rows,
    format_name,
    in_whole_blocks,
)
from dunnock.store.container import Entry, NewerError, entry_of
from dunnock.store.fields import require, tensor_of, typed, whole

T = TypeVar("T")

_CHUNK_WEIGHTS = 1 << 20
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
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
        case Int8() | Int4():
            return _write_rounded(matrix, entries)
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


def _write_rounded(matrix: Int8 | Int4, entries: Entries) -> dict[str, object]:
    """A read may round its rows, so the small tensors are gathered while the first is written."""
    rows, columns = matrix.shape
    layouts = _integer_layouts(format_name(matrix), columns)
    layouts["scales"] = np.dtype(np.float32), ()
    layouts["kept"] = matrix.kept_dtype, (len(matrix.kept_columns),)
    largest, *others = layouts
    gathered: dict[str, list[NDArray[Any]]] = {name: [] for name in others}

    def gathering() -> Iterator[NDArray[Any]]:
        for chunk in _chunks(matrix.read, matrix.shape):
            for name in others:
                gathered[name].append(getattr(chunk, name))
            yield getattr(chunk, largest)

    chunks = {largest: gathering(), **gathered}
    return {
        "format": format_name(matrix),
        "columns": columns,
        "kept_columns": matrix.kept_columns,
        **{
            name: entries.add(Entry(dtype, (rows, *shape), chunks[name]))
            for name, (dtype, shape) in layouts.items()
        },
    }


def _integer_layouts(name: str, columns: int) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
    """The type and the shape of one row of each tensor of integers that a format has."""
    padded = in_whole_blocks(columns)
    if name == "int8":
        return {"codes": (np.dtype(np.int8), (padded,))}
    return {
        "nibbles": (np.dtype(np.uint8), (padded // 2,)),
        "multipliers": (np.dtype(np.int8), (padded // GROUP,)),
    }


def read_matrix(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    readers = {
        "floats": _read_floats,
        "int8": _read_int8,
        "int4": _read_int4,
        "ternary": _read_ternary,
    }
    if (name := typed(record["format"], str)) not in readers:
        raise NewerError(f"the weight format {shown(name)}")
    matrix = readers[name](record, tensors)
    require(min(matrix.shape) > 0, "a matrix is empty")
    return matrix


def _read_floats(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    parts = [tensors[name] for name in typed(record["parts"], list)]
    first = tensor_of(parts[0], WEIGHT_DTYPES, (None, None))
    require(all(part.size for part in parts), "a matrix has an empty part")
    return Floats(tuple(tensor_of(part, [first.dtype], (None, first.shape[1])) for part in parts))


def _rounded_parts(
    record: Any, tensors: Mapping[str, Tensor]
) -> tuple[tuple[int, int], tuple[int, ...], list[Tensor]]:
    """The shape, the kept columns, and the tensors in the order of a read's fields."""
    columns = whole(record["columns"])
    kept_columns = tuple(whole(each, 0, columns) for each in typed(record["kept_columns"], list))
    require(len(set(kept_columns)) == len(kept_columns), "a matrix keeps a column twice")
    scales = tensor_of(tensors[record["scales"]], [np.float32], (None,))
    (rows,) = scales.shape
    kept = tensor_of(tensors[record["kept"]], WEIGHT_DTYPES, (rows, len(kept_columns)))
    integers = [
        tensor_of(tensors[record[name]], [dtype], (rows, *shape))
        for name, (dtype, shape) in _integer_layouts(record["format"], columns).items()
    ]
    return (rows, columns), kept_columns, [*integers, scales, kept]


def _read_int8(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    shape, kept_columns, parts = _rounded_parts(record, tensors)

    def read(start: int, stop: int) -> Int8Rows:
        return Int8Rows._make(part[start:stop] for part in parts)

    return Int8(shape, read, kept_columns, parts[-1].dtype)


def _read_int4(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    shape, kept_columns, parts = _rounded_parts(record, tensors)
    require(shape[1] <= MOST_INT4_COLUMNS, f"a 4-bit matrix has {shape[1]} columns")

    def read(start: int, stop: int) -> Int4Rows:
        return Int4Rows._make(part[start:stop] for part in parts)

    return Int4(shape, read, kept_columns, parts[-1].dtype)


def _read_ternary(record: Any, tensors: Mapping[str, Tensor]) -> Matrix:
    columns = whole(record["columns"])
    width = -(-columns // _TRITS_PER_BYTE)
    packed = tensor_of(tensors[record["trits"]], [np.uint8], (None, width))

    def read(start: int, stop: int) -> NDArray[np.int8]:
        trits = _TRITS.take(packed[start:stop], axis=0).reshape(-1, width * _TRITS_PER_BYTE)
        return np.ascontiguousarray(trits[:, :columns])

    scale = typed(record["scale"], float)
    require(not abs(scale) > _LARGEST_FLOAT32, f"a matrix has the scale {scale}")
    return Ternary((packed.shape[0], columns), read, scale)
