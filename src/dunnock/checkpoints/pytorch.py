"""Files that `torch.save` wrote, in its zip or its legacy format, and plain pickles.

Tensors stay in the file until they are read, so optimiser state costs nothing.
"""

import functools
import io
import struct
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import torchscript
from dunnock.checkpoints.torch_objects import Storage, TorchUnpickler
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError
from dunnock.files import opened

ZIP_MAGIC = b"PK\3\4"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8  # before each storage of the legacy format
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a member's name and extra field
_FREE_UNPACKED, _MOST_COMPRESSION = 1 << 26, 20  # of a pickle that someone has zipped


def is_pytorch(file: WeightFile) -> bool:
    """Or any other pickle of protocol 2 to 5."""
    return file.start.startswith((ZIP_MAGIC, b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def read_pickled(file: WeightFile) -> Any:
    """The file's object, as plain data and `Tensor`s."""
    with opened(file.path) as stream:
        return (_read_zip if file.start.startswith(ZIP_MAGIC) else _read_flat)(file, stream)


def _unpickler(file: WeightFile, stream: BinaryIO) -> TorchUnpickler:
    embedded = functools.cache(functools.partial(_embedded_storage, file))
    return TorchUnpickler(stream, file.path, {"torch.storage._load_from_bytes": embedded})


def _embedded_storage(file: WeightFile, content: bytes) -> Storage:
    """Under plain `pickle.dump`, each storage becomes a legacy file of its own."""
    stream = io.BytesIO(content)
    _, _, system, found, _ = (TorchUnpickler(stream, file.path, {}).read() for _ in range(5))
    _require_little_endian(file, system["little_endian"])
    data = np.frombuffer(content, np.uint8, found.size, stream.tell() + _COUNT_BYTES)
    return Storage(found.dtype, found.size, lambda at, count: data[at : at + count].copy())


def _from(file: WeightFile, start: int) -> Callable[[int, int], NDArray[np.uint8]]:
    return lambda offset, count: file.read(start + offset, count)


def _read_flat(file: WeightFile, stream: BinaryIO) -> Any:
    """The legacy format is five pickles, and then each storage after its count of elements."""
    unpickler = _unpickler(file, stream)
    first = unpickler.read()
    if unpickler.storages:
        raise DunnockError(
            f"{file.path} is only the index of a checkpoint that has been unzipped. Name the file "
            "as torch.save wrote it, or zip the folder again."
        )
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return first
    _, system = (_unpickler(file, stream).read() for _ in range(2))
    _require_little_endian(file, isinstance(system, dict) and system.get("little_endian"))
    unpickler = _unpickler(file, stream)
    content, keys = unpickler.read(), _unpickler(file, stream).read()
    listed = keys if isinstance(keys, list) else [None]
    if sorted(map(repr, listed)) != sorted(map(repr, unpickler.storages)):
        raise DunnockError(f"{file.path} is damaged: its tensors have no data. Copy it again.")
    end = stream.tell()
    for key in keys:
        unpickler.storages[key].read = _from(file, end + _COUNT_BYTES)
        end += _COUNT_BYTES + unpickler.storages[key].size
    if end > file.size:
        raise file.wrong_size(end)
    return content


def _read_zip(file: WeightFile, stream: BinaryIO) -> Any:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise DunnockError(
            f"{file.path} is cut short: it lacks the end that torch.save writes last. If training "
            "is still writing it, wait, or name an earlier checkpoint; otherwise copy it again."
        ) from None
    except (ValueError, NotImplementedError, OSError) as error:
        raise DunnockError(f"{file.path} is damaged ({error}). Copy it again.") from error
    members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    if "data.pkl" not in members:
        raise DunnockError(f"{file.path} is a zip file, but not a checkpoint. Unpack it first.")
    order = _unpacked(file, members["byteorder"]) if "byteorder" in members else b"little"
    _require_little_endian(file, order == b"little")
    unpickler = _unpickler(file, io.BytesIO(_unpacked(file, members["data.pkl"])))
    content = unpickler.read()
    for key, storage in unpickler.storages.items():
        member = members.get(f"data/{key}")
        if member is None or member.file_size < storage.size:
            raise DunnockError(f"{file.path} is damaged: a tensor has no data. Copy it again.")
        storage.read = functools.partial(_read_member, file, member)
    if "constants.pkl" in members and not (content := torchscript.as_checkpoint(content))["model"]:
        raise DunnockError(
            f"{file.path} is a TorchScript program whose weights have no names, as after "
            "torch.jit.freeze. Save the model's state_dict() in its place."
        )
    return content


def _read_member(
    file: WeightFile, member: zipfile.ZipInfo, offset: int, count: int
) -> NDArray[np.uint8]:
    if member.compress_type != zipfile.ZIP_STORED:  # someone has zipped it again
        if len(content := _unpacked(file, member, offset + count)) < offset + count:
            raise DunnockError(f"{file.path} is damaged: a tensor is cut short. Copy it again.")
        return np.frombuffer(content, np.uint8)[offset:].copy()
    header = file.read(member.header_offset, _LOCAL_HEADER.size)
    start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header.tobytes()))
    return file.read(start + offset, count)


def _unpacked(file: WeightFile, member: zipfile.ZipInfo, count: int | None = None) -> bytes:
    if member.compress_type == zipfile.ZIP_STORED and not member.CRC:  # torch.save can omit these
        return _read_member(file, member, 0, member.file_size).tobytes()
    most = max(_FREE_UNPACKED, _MOST_COMPRESSION * min(member.compress_size, file.size))
    if count is None and member.file_size > most:
        raise DunnockError(
            f"{file.path} claims that a part of it unpacks to {member.file_size:,} bytes. Copy it "
            "again, or name the file as torch.save wrote it."
        )
    try:
        with zipfile.ZipFile(file.path) as archive, archive.open(member) as stream:
            return stream.read(member.file_size if count is None else count)
    except Exception as error:  # from zipfile, or from whichever decompressor it uses
        raise DunnockError(f"{file.path} is damaged ({error}). Copy it again.") from error


def _require_little_endian(file: WeightFile, little: object) -> None:
    if not little:
        raise DunnockError(
            f"{file.path} was saved on a big-endian machine. Load it in PyTorch here, and save it "
            "again."
        )
