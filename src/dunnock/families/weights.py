"""A checkpoint's tensors, handed out by name and shape. Each must be used, and each must exist."""

import re

import numpy as np

from dunnock.checkpoints import Checkpoint, Tensor
from dunnock.dtypes import WEIGHT_DTYPES, to_float32
from dunnock.errors import DunnockError, listed
from dunnock.plan import Floats, Value, linear
from dunnock.plan.ops import Vector

_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")  # torch.compile, DistributedDataParallel
_MOST_MISSING = 200
_COMPARED_ROWS = 1024


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.path
        self._tensors = {_WRAPPERS.sub("", name): each for name, each in checkpoint.tensors.items()}
        if len(self._tensors) < len(checkpoint.tensors):
            raise DunnockError(
                f"{self._path} holds tensors both with and without a wrapper's prefix. "
                "Save the state of one model only."
            )
        self._unused = dict.fromkeys(self._tensors)
        self._missing: list[str] = []
        self.parameters = 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A missing one is zeros for now, so that `finish` can list them all."""
        if (tensor := self._tensors.get(name)) is None:
            self._missing.append(name)
            if len(self._missing) > _MOST_MISSING:
                self._unused.clear()
                self.finish()
            zeros = np.broadcast_to(np.float32(0), shape)
            return Tensor(shape, zeros.dtype, lambda start, stop: zeros[start:stop])
        if tensor.shape != shape:
            raise DunnockError(
                f"{name} in {self._path} has shape {list(tensor.shape)}, but the model's settings "
                f"call for {list(shape)}. Check that the settings belong to these weights."
            )
        if tensor.dtype == np.float64:
            tensor = tensor.in_float32()
        if tensor.dtype not in WEIGHT_DTYPES:
            raise DunnockError(
                f"{name} in {self._path} is {tensor.dtype}. Use a copy of the model in float32, "
                "float16 or bfloat16; --bits 8 narrows it at load."
            )
        if name in self._unused:
            del self._unused[name]
            self.parameters += tensor.size
        return tensor

    def vector(self, name: str, size: int) -> Vector:
        return to_float32(self.tensor(name, size).read())

    def matrix(self, name: str, rows: int, columns: int, *, transposed: bool = False) -> Floats:
        if transposed:
            return Floats((self.tensor(name, columns, rows).transposed(),))
        return Floats((self.tensor(name, rows, columns),))

    def linear(
        self, x: Value, name: str, rows: int, *, bias: bool = False, transposed: bool = False
    ) -> Value:
        """`x` through the layer whose tensors are `name.weight` and `name.bias`."""
        matrix = self.matrix(f"{name}.weight", rows, x.size, transposed=transposed)
        return linear(x, matrix, self.vector(f"{name}.bias", rows) if bias else None)

    def head_matrix(self, name: str, embedding: Floats, *, tied: bool) -> Floats:
        """A tied head may be saved again under its own name. If it is equal, one copy is kept."""
        if name not in self and tied:
            return embedding
        own = self.matrix(name, *embedding.shape)
        for start in range(0, embedding.shape[0], _COMPARED_ROWS):
            mine, theirs = (each.read(start, start + _COMPARED_ROWS) for each in (own, embedding))
            if mine.dtype != theirs.dtype or mine.tobytes() != theirs.tobytes():
                return own
        self.parameters -= embedding.shape[0] * embedding.shape[1]
        return embedding

    def ignore(self, pattern: str) -> None:
        """For buffers, such as masks, that the plan has no need of."""
        self._unused = {name: None for name in self._unused if not re.fullmatch(pattern, name)}

    def finish(self) -> None:
        problems = []
        if self._missing:
            problems.append(f"lacks {listed(self._missing)}")
        if self._unused:
            problems.append(
                f"has tensors that its architecture does not use: {listed(self._unused)}"
            )
        if problems:
            raise DunnockError(
                f"{self._path} {', and '.join(problems)}. Check that the settings belong to these "
                "weights, and that the whole language model was saved."
            )
