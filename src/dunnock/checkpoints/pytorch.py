"""Files that `torch.save` wrote, in its zip or its legacy format, and plain pickles.

Tensors stay in the file until they are read, so optimiser state costs nothing.
"""

import functools
import io
import math
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import torchscript
from dunnock.checkpoints.tensor import Tensor
from dunnock.checkpoints.unpickling import Builder, Unpickler, no_tuple
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import BFLOAT16
from dunnock.errors import DunnockError
from dunnock.files import opened

_ZIP = b"PK\3\4"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a member's name and extra field
_MOST_AXES = 32
_MOST_REPEATED = 1 << 24  # elements of an expanded tensor, beyond those that are stored
_FREE_UNPACKED, _MOST_COMPRESSION = 1 << 26, 20  # of a pickle that someone has zipped
_STORAGES: dict[str, Any] = {
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": BFLOAT16,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
    "torch.ComplexFloatStorage": np.complex64,
    "torch.ComplexDoubleStorage": np.complex128,
}
# Newer types have no storage class. Of any others, such as float8, only the name is kept.
_NEWER_DTYPES = {f"torch.uint{bits}": f"uint{bits}" for bits in (16, 32, 64)}


def is_pytorch(file: WeightFile) -> bool:
    """Or any other pickle of protocol 2 to 5."""
    return file.start.startswith((_ZIP, b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def read_pickled(file: WeightFile) -> Any:
    """The file's object, as plain data and `Tensor`s."""
    with opened(file.path) as stream:
        return _read_zip(file, stream) if file.start.startswith(_ZIP) else _read_flat(file, stream)


@dataclass
class _Storage:
    dtype: np.dtype[Any]
    size: int  # in bytes
    read: Callable[[int, int], NDArray[np.uint8]] | None = None  # set once its place is known


def _tensor(
    storage: _Storage, offset: int, shape: Any, strides: Any, dtype: np.dtype[Any] | None = None
) -> Tensor:
    """A view of a storage. Its offset and strides count elements."""
    element = storage.dtype if dtype is None else dtype
    shape, strides, size = tuple(shape), tuple(strides), element.itemsize

    def span(lengths: tuple[int, ...]) -> int:
        reach = sum((length - 1) * stride for length, stride in zip(lengths, strides, strict=True))
        return reach + 1 if all(lengths) else 0

    sound = all(type(each) is int and 0 <= each < 1 << 48 for each in (offset, *shape, *strides))
    if not sound or len(shape) > _MOST_AXES:
        raise ValueError("a tensor has an impossible shape")
    if (reach := span(shape)) and (offset + reach) * size > storage.size:
        raise ValueError("a tensor lies outside its storage")

    # A vast mask that is never read does no harm.
    is_vast = math.prod(filter(None, shape)) > reach + _MOST_REPEATED

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        if is_vast:
            raise DunnockError(
                f"The checkpoint stretches {reach:,} stored numbers to a tensor of the shape "
                f"{list(shape)}. Copy it again, or save that tensor's .contiguous()."
            )
        lengths = (stop - start, *shape[1:]) if shape else ()
        if not span(lengths) or storage.read is None:
            return np.zeros(lengths, element)
        first = offset + (start * strides[0] if shape else 0)
        content = storage.read(first * size, span(lengths) * size)
        return np.ndarray(lengths, element, content, strides=[each * size for each in strides])

    return Tensor(shape, element, read_rows)


def _newer_tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    name = rest[2].class_name
    dtype = _NEWER_DTYPES.get(name) or [(name.removeprefix("torch."), np.uint8)]
    return _tensor(storage, offset, shape, strides, np.dtype(dtype))


_BUILDERS: dict[str, Builder] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: _tensor(*arguments[:4]),
    "torch._utils._rebuild_tensor_v3": _newer_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    **torchscript.BUILDERS,
}


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: BinaryIO, path: Path) -> None:
        super().__init__(stream, path, _BUILDERS)
        self.storages: dict[str, _Storage] = {}

    def is_data(self, module: str, name: str) -> bool:
        # Sparse and quantised tensors, and the like: nothing that a family could use.
        other_tensor = module.startswith("torch.") and name.startswith(("_rebuild", "_get_layout"))
        plain = f"{module}.{name}" in ("torch.device", "torch.storage._load_from_bytes")
        return other_tensor or plain or super().is_data(module, name)

    def persistent_load(self, identity: Any) -> object:
        if identity[0] != "storage":  # the legacy format also stores a module's source text
            return no_tuple(identity[1])
        _, kind, key, _device, count, *view = identity
        if type(key) not in (str, int) or type(count) is not int or count < 0:
            raise ValueError("a storage has no name or no size")
        if any(view):
            raise ValueError("a view of a storage, from before PyTorch 0.4")
        dtype = np.dtype(_STORAGES.get(kind.class_name, np.uint8))
        return self.storages.setdefault(key, _Storage(dtype, count * dtype.itemsize))


def _from(file: WeightFile, start: int) -> Callable[[int, int], NDArray[np.uint8]]:
    return lambda offset, count: file.read(start + offset, count)


def _read_flat(file: WeightFile, stream: BinaryIO) -> Any:
    """The legacy format is five pickles, and then each storage after its count of elements."""
    first = _TorchUnpickler(stream, file.path).read()
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return first
    _, system = (_TorchUnpickler(stream, file.path).read() for _ in range(2))
    _require_little_endian(file, isinstance(system, dict) and system.get("little_endian"))
    unpickler = _TorchUnpickler(stream, file.path)
    content, keys = unpickler.read(), _TorchUnpickler(stream, file.path).read()
    listed = keys if isinstance(keys, list) else [None]
    if sorted(map(repr, listed)) != sorted(map(repr, unpickler.storages)):
        raise DunnockError(f"{file.path} is damaged: its tensors have no data. Copy it again.")
    end = stream.tell()
    for key in keys:
        unpickler.storages[key].read = _from(file, end + 8)
        end += 8 + unpickler.storages[key].size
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
    unpickler = _TorchUnpickler(io.BytesIO(_unpacked(file, members["data.pkl"])), file.path)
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
