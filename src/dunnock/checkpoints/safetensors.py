"""The safetensors format. The library checks the header; the bytes are then read lazily."""

import json
from typing import Any

import numpy as np

from dunnock.checkpoints.tensor import Tensor, in_file
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import BFLOAT16
from dunnock.errors import DunnockError

_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": BFLOAT16,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
    "C64": np.complex64,
    "BOOL": np.bool_,
}
_LENGTH_BYTES = 8


def is_safetensors(file: WeightFile) -> bool:
    return file.start[_LENGTH_BYTES:].startswith(b'{"')


def read_safetensors(file: WeightFile) -> dict[str, Tensor]:
    import safetensors

    data_start = _LENGTH_BYTES + int.from_bytes(file.start[:_LENGTH_BYTES], "little")
    try:
        safetensors.safe_open(file.path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise _explain(file, data_start, error) from None

    tensors = {}
    for name, entry in _entries(file, data_start).items():
        if entry["dtype"] not in _DTYPES:
            raise DunnockError(
                f"{file.path} stores {name!r} as {entry['dtype']}, which Dunnock cannot run. "
                "Use a copy of the model in float32, float16 or bfloat16."
            )
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = in_file(file, offset, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return tensors


def _entries(file: WeightFile, data_start: int) -> dict[str, Any]:
    header = json.loads(file.read(_LENGTH_BYTES, data_start - _LENGTH_BYTES).tobytes())
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def _explain(file: WeightFile, data_start: int, error: Exception) -> DunnockError:
    """The library does not say when a file is merely cut short, which is the usual fault."""
    if is_safetensors(file):
        if data_start > file.size:
            return file.wrong_size(data_start)
        try:
            ends = [entry["data_offsets"][1] for entry in _entries(file, data_start).values()]
            if (expected := data_start + max(ends)) != file.size:
                return file.wrong_size(expected)
        except (ValueError, TypeError, LookupError, RecursionError):
            pass  # the header itself is damaged, as the library's message says
    return DunnockError(f"{file.path} is not a sound safetensors file ({error}). Copy it again.")
