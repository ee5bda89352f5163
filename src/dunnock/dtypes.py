"""The float types that weights are stored in.

NumPy has no bfloat16. Importing ml_dtypes for one takes longer than loading a small model does,
and all that is needed here is to carry the bits to the kernels.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
WEIGHT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)


def name_of(dtype: np.dtype[Any]) -> str:
    """A type that NumPy lacks is a record of one field, named after it."""
    return dtype.names[0] if dtype.names else dtype.name


def to_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype == BFLOAT16:
        array = np.left_shift(array["bfloat16"], 16, dtype=np.uint32).view(np.float32)
    return np.asarray(array, np.float32)
