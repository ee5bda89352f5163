"""What PyTorch puts in a pickle: storages, and tensors that are views of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import torchscript
from dunnock.checkpoints.tensor import Tensor
from dunnock.checkpoints.unpickling import Builder, Unpickler, no_tuple
from dunnock.dtypes import BFLOAT16
from dunnock.errors import DunnockError

_MOST_AXES = 32
_MOST_REPEATED = 1 << 24  # elements of an expanded tensor, beyond those that are stored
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


@dataclass
class Storage:
    dtype: np.dtype[Any]
    size: int  # in bytes
    read: Callable[[int, int], NDArray[np.uint8]] | None = None  # set once its place is known


def _tensor(
    storage: Storage, offset: int, shape: Any, strides: Any, dtype: np.dtype[Any] | None = None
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
        if not span(lengths):
            return np.zeros(lengths, element)
        assert storage.read, "a file is refused unless it has every storage"
        first = offset + (start * strides[0] if shape else 0)
        content = storage.read(first * size, span(lengths) * size)
        return np.ndarray(lengths, element, content, strides=[each * size for each in strides])

    return Tensor(shape, element, read_rows)


def _tensor_v2(*arguments: Any) -> Tensor:
    return _flagged(_tensor(*arguments[:4]), *arguments[6:])


def _tensor_v3(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    name = rest[2].class_name
    dtype = _NEWER_DTYPES.get(name) or [(name.removeprefix("torch."), np.uint8)]
    return _flagged(_tensor(storage, offset, shape, strides, np.dtype(dtype)), *rest[3:])


def _flagged(stored: Tensor, flags: Any = None) -> Tensor:
    """PyTorch conjugates and negates lazily, and saves only a note that it is still to be done."""
    if not flags:
        return stored
    is_conjugate = flags.get("conj") and stored.dtype.kind == "c"
    is_negated = flags.get("neg") and stored.dtype.kind in "fc"

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        rows = stored[start:stop] if stored.shape else stored.read()
        rows = rows.conj() if is_conjugate else rows
        return np.asarray(-rows if is_negated else rows)

    return Tensor(stored.shape, stored.dtype, read_rows)


_BUILDERS: dict[str, Builder] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    **torchscript.BUILDERS,
}


class TorchUnpickler(Unpickler):
    def __init__(self, stream: BinaryIO, path: Path, builders: Mapping[str, Builder]) -> None:
        super().__init__(stream, path, {**_BUILDERS, **builders})
        self.storages: dict[str, Storage] = {}

    def is_data(self, module: str, name: str) -> bool:
        # Sparse and quantised tensors, and the like: nothing that a family could use.
        other_tensor = module.startswith("torch.") and name.startswith(("_rebuild", "_get_layout"))
        return (
            other_tensor or (module, name) == ("torch", "device") or super().is_data(module, name)
        )

    def persistent_load(self, identity: Any) -> object:
        if identity[0] != "storage":  # the legacy format also stores a module's source text
            return no_tuple(identity[1])
        _, kind, key, _device, count, *view = identity
        if type(key) not in (str, int) or type(count) is not int or count < 0:
            raise ValueError("a storage has no name or no size")
        if any(view):
            raise ValueError("a view of a storage, from before PyTorch 0.4")
        dtype = np.dtype(_STORAGES.get(kind.class_name, np.uint8))
        return self.storages.setdefault(key, Storage(dtype, count * dtype.itemsize))
