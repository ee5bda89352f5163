"""The file: safetensors, with a version in front, a JSON manifest, and a checksum at the end.

The safetensors library checks what is read. It cannot write here, as it wants every tensor in
memory at once.
"""

import contextlib
import io
import json
import math
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

import dunnock
from dunnock.checkpoints import Tensor
from dunnock.checkpoints.safetensors import read_safetensors
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import name_of
from dunnock.errors import DunnockError, shown
from dunnock.files import opened
from dunnock.notices import Progress

VERSION = 1
PARTIAL_SUFFIX = ".partial"

# These follow the header's length in every version, so that any release can name a newer one.
_MAGIC = b'{"__metadata__":{"dunnock_format":'
_VERSIONS = re.compile(re.escape(_MAGIC) + rb'"(\d+)","written_by":"([\w.+!-]*)"')
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 16
_PIECE_BYTES = 1 << 20
_BYTE = np.dtype(np.uint8)
_TYPE_NAMES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int8": "I8",
    "uint8": "U8",
}


class Entry(NamedTuple):
    """A tensor to write. Its chunks are asked for once, after those of all earlier entries."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: Iterable[NDArray[Any]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def contents(self) -> Iterator[memoryview]:
        for chunk in self.chunks:
            yield np.ascontiguousarray(chunk, self.dtype).reshape(-1).view(_BYTE).data


def entry_of(content: bytes | NDArray[Any]) -> Entry:
    array = np.frombuffer(content, _BYTE) if isinstance(content, bytes) else content
    return Entry(array.dtype, array.shape, [array])


def is_stored(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts as one of this format does, in any version."""
    try:
        if not os.path.isfile(path):  # reading a pipe would wait for ever
            return False
        with open(path, "rb") as file:
            return file.read(_LENGTH_BYTES + len(_MAGIC))[_LENGTH_BYTES:] == _MAGIC
    except OSError:
        return False


def write(path: Path, manifest: Mapping[str, object], entries: Mapping[str, Entry]) -> None:
    """The path holds the whole new file or what it held before, whenever the process ends."""
    import xxhash

    entries = {"manifest": entry_of(as_json(manifest)), **entries}
    header = _header({**entries, "checksum": Entry(_BYTE, (_CHECKSUM_BYTES,), [])})
    checksum = xxhash.xxh3_128(header)
    total = len(header) + sum(entry.size for entry in entries.values())
    with replacing(path) as file, Progress("Writing weights", total) as progress:
        file.write(header)
        for entry in entries.values():
            for content in entry.contents():
                checksum.update(content)
                file.write(content)
                progress.reach(file.tell())
        file.write(checksum.digest())


def as_json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":"), default=_plain).encode()


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise DunnockError(
        f"The setting {shown(value)} cannot be stored. Give it as numbers, text, lists or dicts."
    )


def _header(entries: Mapping[str, Entry]) -> bytes:
    versions = {"dunnock_format": str(VERSION), "written_by": dunnock.__version__}
    header: dict[str, object] = {"__metadata__": versions}
    offset = 0
    for name, entry in entries.items():
        header[name] = {
            "dtype": _TYPE_NAMES[name_of(entry.dtype)],
            "shape": [int(length) for length in entry.shape],
            "data_offsets": [offset, offset := offset + int(entry.size)],
        }
    content = json.dumps(header, separators=(",", ":")).encode()
    content += b" " * (-len(content) % _LENGTH_BYTES)
    return len(content).to_bytes(_LENGTH_BYTES, "little") + content


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".dunnock-{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class _HeldFile(WeightFile):
    """Stays readable though another process replaces or evicts it. Windows stops that process."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with opened(path) as file:
            self._file = io.FileIO(os.dup(file.fileno()))
        weakref.finalize(self, self._file.close)
        self._written = os.fstat(self._file.fileno()).st_mtime_ns
        self._seeking = threading.Lock()

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        content, done = np.empty(count, np.uint8), 0
        try:
            while got := self._read_into(content[done:].data, offset + done):
                done += got
        except OSError as error:
            raise DunnockError(f"Cannot read {self.path}: {error.strerror}.") from error
        if done != count or os.fstat(self._file.fileno()).st_mtime_ns != self._written:
            raise self.changed()
        return content

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # forked processes share a file's position, so it is not used
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seeking:  # Windows, which has no fork either
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0


class NewerError(Exception):
    """The file holds something, named in the message, that this release does not know."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[Any, dict[str, Tensor]]]:
    """The manifest and the tensors. Within this block, whatever is amiss is the file's fault."""
    file = _HeldFile(path)
    if not (versions := _VERSIONS.match(file.start, _LENGTH_BYTES)):
        raise DunnockError(f"{path} is not a Dunnock pack. Make one with `dunnock pack`.")
    try:
        if int(versions[1]) > VERSION:
            raise NewerError(f"version {int(versions[1])} of the format")
        tensors = read_safetensors(file)
        _verify(file)
        yield json.loads(tensors["manifest"].read().tobytes()), tensors
    except NewerError as error:
        raise DunnockError(
            f"{path} was written by Dunnock {versions[2].decode()} and uses {error}, which "
            f"Dunnock {dunnock.__version__} cannot read. Upgrade Dunnock."
        ) from None
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DunnockError(f"{path} is damaged: {cause!s:.200}. Copy or pack it again.") from error


def _verify(file: WeightFile) -> None:
    import xxhash

    checksum, end = xxhash.xxh3_128(), file.size - _CHECKSUM_BYTES
    for start in range(0, end, _PIECE_BYTES):
        checksum.update(file.read(start, min(_PIECE_BYTES, end - start)).data)
    if checksum.digest() != file.read(end, _CHECKSUM_BYTES).tobytes():
        raise ValueError("its checksum does not match")
