"""llama2.c's `.bin` files, in versions 0, 1 and 2. Tensors get the names of its PyTorch model."""

import math
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.tensor import Tensor, in_file
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError

_MAGIC = struct.pack("<I", 0x616B3432)
_SIZES = struct.Struct("<7i")
_SIZE_NAMES = (
    "dim",
    "hidden_dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "vocab_size",
    "max_seq_len",
)
_HEADER_BYTES = 256
_MOST_LAYERS = 4096

_Shape = tuple[int, ...]


def is_llama2c(file: WeightFile) -> bool:
    """Version 0 has no magic number, so it is known by sizes that could be a model's."""
    return file.start.startswith(_MAGIC) or (
        len(file.start) >= _SIZES.size and _are_plausible(_SIZES.unpack_from(file.start))
    )


def _are_plausible(sizes: tuple[int, ...]) -> bool:
    width, hidden, layers, heads, kv_heads, vocabulary, context = sizes
    positive = (width, hidden, layers, heads, kv_heads, abs(vocabulary), context)
    if not all(0 < size <= 1 << 24 for size in positive) or layers > _MOST_LAYERS:
        return False
    return width % (2 * heads) == 0 and heads % kv_heads == 0


def read_llama2c(file: WeightFile) -> Checkpoint:
    version, group = 0, 0
    if file.start.startswith(_MAGIC):
        if file.size < _HEADER_BYTES:
            raise file.wrong_size(_HEADER_BYTES)
        version, *values, tied, group = struct.unpack_from("<i7iBi", file.start, len(_MAGIC))
        if version not in (1, 2):
            raise DunnockError(
                f"{file.path} is a llama2.c file of version {version}, and only 0, 1 and 2 are "
                "known. Export it again with --version 1."
            )
        if not _are_plausible(tuple(values)) or (version == 2 and group <= 0):
            raise DunnockError(f"{file.path} has a damaged llama2.c header. Export it again.")
        sizes, offset = dict(zip(_SIZE_NAMES, values, strict=True)), _HEADER_BYTES
    else:
        sizes = dict(zip(_SIZE_NAMES, _SIZES.unpack_from(file.start), strict=True))
        tied, offset = sizes["vocab_size"] > 0, _SIZES.size
    sizes["vocab_size"] = abs(sizes["vocab_size"])

    tensors = {}
    for name, shape in _contents(sizes, version, tied):
        count = math.prod(shape)
        if version == 2 and len(shape) == 2:
            if count % group:
                raise DunnockError(
                    f"{file.path} has groups of {group}, which do not divide its {name}. "
                    "Export it again."
                )
            tensors[name] = _grouped(file, offset, shape, group)
            offset += count + 4 * count // group
        else:
            tensors[name] = in_file(file, offset, np.float32, shape)
            offset += 4 * count
    if offset != file.size:
        raise file.wrong_size(offset)
    tensors.pop("rope_tables", None)
    return Checkpoint(file.path, "llama2.c", tensors, sizes)


def _contents(sizes: dict[str, int], version: int, tied: bool) -> Iterator[tuple[str, _Shape]]:
    width, hidden, layers, heads, kv_heads, vocabulary, context = sizes.values()
    head_size = width // heads
    shapes: dict[str, _Shape] = {
        "tok_embeddings": (vocabulary, width),
        "attention_norm": (width,),
        "attention.wq": (width, width),
        "attention.wk": (kv_heads * head_size, width),
        "attention.wv": (kv_heads * head_size, width),
        "attention.wo": (width, width),
        "ffn_norm": (width,),
        "feed_forward.w1": (hidden, width),
        "feed_forward.w2": (width, hidden),
        "feed_forward.w3": (hidden, width),
        "norm": (width,),
    }
    # Later versions put the norms first, and keep the order otherwise.
    for name in shapes if version == 0 else sorted(shapes, key=lambda name: len(shapes[name])):
        once = name in ("tok_embeddings", "norm")
        for prefix in [""] if once else [f"layers.{layer}." for layer in range(layers)]:
            yield f"{prefix}{name}.weight", shapes[name]
    if version == 0:
        yield "rope_tables", (context * head_size,)
    if not tied:
        yield "output.weight", (vocabulary, width)


def _grouped(file: WeightFile, offset: int, shape: _Shape, group: int) -> Tensor:
    """All the int8 values, then a float32 scale per group. Groups may cross rows."""
    rows, columns = shape

    def read_rows(start: int, stop: int) -> NDArray[np.float32]:
        first, end = start * columns // group, -(-stop * columns // group)
        values = file.read(offset + first * group, (end - first) * group).view(np.int8)
        scales = file.read(offset + rows * columns + 4 * first, 4 * (end - first)).view(np.float32)
        with np.errstate(all="ignore"):  # weights that are not finite are reported at the logits
            flat = (values.reshape(-1, group) * scales[:, None]).ravel()
        skipped = first * group
        return flat[start * columns - skipped : stop * columns - skipped].reshape(-1, columns)

    return Tensor(shape, np.dtype(np.float32), read_rows)
