"""Writing Parquet. A Parquet input's columns are copied as they are; others' types are found."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from dunnock.tools.rows.parquet import ROWS_AT_ONCE, batches_of, schema_of
from dunnock.tools.rows.table import Format, Table, as_text
from dunnock.tools.rows.writing import Added

_GROUP_ROWS, _GROUP_BYTES = 16_384, 4 << 20
_MOST_FIELDS = 100  # an object with more keys is a lookup table, and no record
_DEEPEST = 32  # Arrow reads a schema of 100 levels, and a list takes two
_EXACT_IN_A_FLOAT = 2**53

# A shape is None, one of these names, [shape] or {key: shape}. Whatever fits no type is text.
_Shape = Any
_TYPES = {
    None: pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "text": pa.string(),
}
_WIDENED = {frozenset(("int", "long")): "long", frozenset(("int", "float")): "float"}


def write_parquet(file: BinaryIO, table: Table, added: Added) -> None:
    plain = [name for name in added.columns if name not in added.texts]
    found = _fields(plain, added.read() if plain else ())
    new = pa.schema([found.get(name) or pa.field(name, pa.string()) for name in added.columns])
    if table.format is Format.PARQUET:
        own, batches = schema_of(table.path), batches_of(table.path)
    else:
        fields = _fields(table.columns, (row.values for row in table))
        own, rows = pa.schema(fields.values()), (row.values for row in table)
        pieces = iter(lambda: list(itertools.islice(rows, ROWS_AT_ONCE)), [])
        batches = (_batch(piece, table.columns, own) for piece in pieces)
    schema, more = pa.schema([*own, *new], own.metadata), added.read()

    def widened(batch: Any) -> Any:
        rest = _batch(list(itertools.islice(more, len(batch))), added.columns, new)
        return pa.record_batch([*batch.columns, *rest.columns], schema=schema)

    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(map(widened, batches)):
            writer.write_table(pa.Table.from_batches(group, schema))
            group.clear()  # or it would be held while the next one is gathered
            pa.default_memory_pool().release_unused()


def _groups(batches: Iterable[Any]) -> Iterator[list[Any]]:
    group, rows, size = [], 0, 0
    for batch in batches:
        group.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield group
            group, rows, size = [], 0, 0
    if group:
        yield group


def _batch(rows: list[Mapping[str, object]], names: Iterable[str], schema: Any) -> Any:
    arrays = [
        pa.array([_fitted(row.get(name), kind) for row in rows], kind)
        for name, kind in zip(names, schema.types, strict=True)
    ]
    return pa.record_batch(arrays, schema=schema)


def _fitted(value: Any, kind: Any) -> object:
    if value is None:
        return None
    if pa.types.is_string(kind):
        return _encodable(as_text(value))
    if isinstance(value, list):
        return [_fitted(each, kind.value_type) for each in value]
    if isinstance(value, dict):
        return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
    return value


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _fields(names: Iterable[str], rows: Iterable[Mapping[str, object]]) -> dict[str, Any]:
    """Arrow's own inference sees one batch at a time, and refuses a column of mixed types."""
    shapes: dict[str, _Shape] = dict.fromkeys(names)
    for row in rows:
        for name, value in row.items():
            if name in shapes:
                shapes[name] = _with(shapes[name], value)
    return {name: pa.field(_encodable(name), _type(shape)) for name, shape in shapes.items()}


def _with(shape: _Shape, value: object) -> _Shape:
    """The narrowest shape that holds this value too."""
    if value is None or shape == "text":
        return shape
    if isinstance(value, list) and isinstance(shape, list | None):
        inner = shape[0] if shape else None
        for each in value:
            inner = _with(inner, each)
        return [inner]
    if isinstance(value, dict) and isinstance(shape, dict | None):
        known = shape or {}
        known |= {key: _with(known.get(key), each) for key, each in value.items()}
        fits = len(known) <= _MOST_FIELDS and all(key == _encodable(key) for key in value)
        return known if fits else "text"
    name = _name_of(value)
    if shape in (None, name):
        return name
    return _WIDENED.get(frozenset((shape, name)), "text") if isinstance(shape, str) else "text"


def _name_of(value: object) -> str:
    if isinstance(value, bool | float):
        return type(value).__name__
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return "int" if abs(value) <= _EXACT_IN_A_FLOAT else "long"
    return "text"


def _type(shape: _Shape, depth: int = 0) -> Any:
    if not isinstance(shape, list | dict):
        return _TYPES[shape]
    if not shape or depth == _DEEPEST:  # Parquet has no record without fields
        return pa.string()
    if isinstance(shape, list):
        return pa.list_(_type(shape[0], depth + 1))
    return pa.struct({key: _type(each, depth + 1) for key, each in shape.items()})
