"""floppyLLM's export: five ternary weights to a byte, and a `.meta` file that describes them."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.pytorch import read_pickled
from dunnock.checkpoints.tensor import Tensor
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import to_float32
from dunnock.errors import DunnockError

_PER_BYTE = 5
_TRITS = (np.arange(3**_PER_BYTE)[:, None] // 3 ** np.arange(_PER_BYTE) % 3 - 1).astype(np.int8)


def meta_of(blob: Path) -> Path:
    return blob.with_name(blob.name + ".meta")


def read_base3(file: WeightFile) -> Checkpoint:
    meta = read_pickled(WeightFile(meta_of(file.path)))
    try:
        tensors = dict(meta["high_prec"])
        order = [(str(name), tuple(map(int, shape))) for name, shape in meta["weight_order"]]
        scales = {name: _scale(meta["scales"][name]) for name, _ in order}
        sound = all(isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items())
        sound &= all(shape and min(shape) > 0 for _, shape in order)
    except (TypeError, ValueError, LookupError, OverflowError):
        sound = False
    if not sound:
        raise DunnockError(
            f"{meta_of(file.path)} does not hold a sound weight_order, scales and high_prec. "
            "Export the model again."
        )
    offset = 0
    for name, shape in order:
        tensors[name] = _trits(file, offset, shape, scales[name])
        offset += -(-math.prod(shape) // _PER_BYTE)
    if offset != file.size:
        raise DunnockError(
            f"{file.path} has {file.size:,} bytes, but its .meta file describes {offset:,}. It is "
            "cut short or from another export: copy both files again."
        )
    return Checkpoint(file.path, "base-3", tensors, {})


def _scale(value: Tensor | float) -> float:
    scale = float(to_float32(value.read()).item() if isinstance(value, Tensor) else value)
    if abs(scale) > float(np.finfo(np.float32).max):
        raise OverflowError
    return scale


def _trits(file: WeightFile, offset: int, shape: tuple[int, ...], scale: float) -> Tensor:
    columns = math.prod(shape[1:])

    def read_rows(start: int, stop: int) -> NDArray[np.int8]:
        first, skipped = divmod(start * columns, _PER_BYTE)  # rows do not start on a byte
        count = (stop - start) * columns
        packed = file.read(offset + first, -(-(skipped + count) // _PER_BYTE))
        if packed.max(initial=0) >= len(_TRITS):
            raise DunnockError(
                f"{file.path} has a byte above 242, so it is damaged or is not packed in base 3. "
                "Copy it again."
            )
        return _TRITS[packed].ravel()[skipped : skipped + count].reshape(-1, *shape[1:])

    return Tensor(shape, np.dtype(np.int8), read_rows, ternary_scale=scale)
