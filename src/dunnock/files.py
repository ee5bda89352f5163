"""Reading files, with errors that name the file and the cause."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from dunnock.errors import DunnockError, shown

_MOST_MB = 256
_PIECE_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise DunnockError(f"{path} is missing. Copy or download it again.") from None
    except OSError as error:
        raise DunnockError(f"Cannot read {path}: {error.strerror or error}.") from error


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise DunnockError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it."
        )


def read_bytes(path: Path, most_mb: int = _MOST_MB) -> bytes:
    with opened(path) as file:
        if os.fstat(file.fileno()).st_size > most_mb << 20:
            raise DunnockError(
                f"{path} is over {most_mb:,} MB, the limit for such a file. Name a smaller one."
            )
        content = file.read()
    refuse_lfs_pointer(path, content)
    return content


def read_text(path: Path, encoding: str = "utf-8-sig", most_mb: int = _MOST_MB) -> str:
    try:
        return read_bytes(path, most_mb).decode(encoding)
    except UnicodeDecodeError as error:
        raise DunnockError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without it, the first of two like keys is lost in silence."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {shown(key)} twice")
        found[key] = value
    return found


def read_json(path: Path, *, by_hand: bool = False) -> dict[str, Any]:
    """A file that is written by hand may not repeat a key. Others are read as their makers do."""
    try:
        content = json.loads(read_text(path), object_pairs_hook=unique_keys if by_hand else None)
    except (ValueError, RecursionError) as error:
        raise DunnockError(f"{path} is not valid JSON: {error}. Repair or replace it.") from None
    if not isinstance(content, dict):
        raise DunnockError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def file_digest(path: Path) -> str:
    import xxhash

    digest = xxhash.xxh3_128()
    with opened(path) as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
