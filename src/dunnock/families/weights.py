"""A checkpoint's tensors, handed out by name and shape. Each must be used, and each must exist."""

import re

import numpy as np

from dunnock.checkpoints import Checkpoint, Tensor
from dunnock.dtypes import WEIGHT_DTYPES, name_of, to_float32
from dunnock.errors import DunnockError, listed
from dunnock.plan import Floats, Matrix, Ternary, Value, layer_norm, linear
from dunnock.plan.ops import Vector

# DistributedDataParallel's, and that of torch.compile, which may also wrap single blocks.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")
_NORM_NAMES = (("weight", "bias"), ("gamma", "beta"), ("scale", "shift"))
_MOST_MISSING = 200
_COMPARED_ROWS = 1024


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.path
        self._tensors = {_WRAPPERS.sub("", name): each for name, each in checkpoint.tensors.items()}
        # A wrapper, as in Lightning, leaves its name for the whole model on every tensor. But all
        # of a GPT's are in its own `transformer`, if its head is tied.
        holder = next(iter(self._tensors), "").partition(".")[0] + "."
        if holder != "transformer." and all(name.startswith(holder) for name in self._tensors):
            inner = ((name.removeprefix(holder), each) for name, each in self._tensors.items())
            self._tensors = {_WRAPPERS.sub("", name): each for name, each in inner}
        if len(self._tensors) < len(checkpoint.tensors):
            raise DunnockError(
                f"{self._path} holds tensors both with and without a wrapper's prefix. "
                "Save the state of one model only."
            )
        self._unused = dict.fromkeys(self._tensors)
        self._missing: list[str] = []
        self.sizes: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self), None)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self._tensors if (match := re.fullmatch(pattern, name))]

    def count(self, prefix: str) -> int:
        """How many numbered parts follow `prefix`, going by the highest number."""
        numbers = self.matching(rf"{re.escape(prefix)}\.(\d{{1,9}})\..*")
        return max((int(match[1]) + 1 for match in numbers), default=0)

    def shape(self, name: str, axes: int | None = None) -> tuple[int, ...]:
        """Of a tensor that the family takes its sizes from."""
        if name not in self:
            self._missing.append(name)
            self._give_up()
        shape = self._tensors[name].shape
        if axes not in (None, len(shape)) or not all(shape):
            raise DunnockError(f"{name} in {self._path} has the wrong shape, {list(shape)}.")
        return shape

    def _give_up(self) -> None:
        self._unused.clear()
        self.finish()

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A missing one is zeros for now, so that `finish` can list them all."""
        if (tensor := self._tensors.get(name)) is None:
            self._missing.append(name)
            if len(self._missing) > _MOST_MISSING:
                self._give_up()
            zeros = np.broadcast_to(np.float32(0), shape)
            return Tensor(shape, zeros.dtype, lambda start, stop: zeros[start:stop])
        if tensor.shape != shape:
            raise DunnockError(
                f"{name} in {self._path} has shape {list(tensor.shape)}, but the model's settings "
                f"call for {list(shape)}. Check that the settings belong to these weights."
            )
        if tensor.dtype == np.float64:
            tensor = tensor.in_float32()
        if tensor.dtype not in WEIGHT_DTYPES and tensor.ternary_scale is None:
            raise DunnockError(
                f"{name} in {self._path} is {name_of(tensor.dtype)}. Use a copy of the model in "
                "float32, float16 or bfloat16; --bits 8 narrows it at load."
            )
        if name in self._unused:
            del self._unused[name]
            self.sizes[name] = tensor.size
        return tensor

    def floats(self, name: str, *shape: int) -> Tensor:
        if (tensor := self.tensor(name, *shape)).ternary_scale is not None:
            raise DunnockError(f"{name} in {self._path} is ternary, where only floats can be.")
        return tensor

    def vector(self, name: str, *shape: int) -> Vector:
        return to_float32(self.floats(name, *shape).read()).ravel()

    def matrix(self, name: str, rows: int, columns: int, *, transposed: bool = False) -> Floats:
        if transposed:
            return Floats((self.floats(name, columns, rows).transposed(),))
        return Floats((self.floats(name, rows, columns),))

    def linear(
        self, x: Value, name: str, rows: int, *, bias: bool = False, transposed: bool = False
    ) -> Value:
        """`x` through the layer whose tensors are `name.weight` and `name.bias`."""
        matrix: Matrix
        stored = self._tensors.get(f"{name}.weight")
        if stored is not None and stored.ternary_scale is not None:
            trits = self.tensor(f"{name}.weight", rows, x.size)
            matrix = Ternary((rows, x.size), lambda a, b: trits[a:b], stored.ternary_scale)
        else:
            matrix = self.matrix(f"{name}.weight", rows, x.size, transposed=transposed)
        return linear(x, matrix, self.vector(f"{name}.bias", rows) if bias else None)

    def layer_norm(self, x: Value, name: str, *, bias: bool = True, epsilon: float = 1e-5) -> Value:
        """Hand-written norms call their gain and bias by several names."""
        names = next((pair for pair in _NORM_NAMES if f"{name}.{pair[0]}" in self), _NORM_NAMES[0])
        gain = self.vector(f"{name}.{names[0]}", x.size)
        return layer_norm(
            x, gain, self.vector(f"{name}.{names[1]}", x.size) if bias else None, epsilon
        )

    def embedding(self, name: str, head: str, rows: int, columns: int, *, tied: bool) -> Floats:
        """Of two tied tensors, safetensors keeps either one."""
        only_head = tied and name not in self and head in self
        return self.matrix(head if only_head else name, rows, columns)

    def head_matrix(self, name: str, embedding: Floats, *, tied: bool) -> Floats:
        """A tied head may be saved again under its own name. If it is equal, one copy is kept."""
        if tied and name not in self._unused:
            return embedding
        own = self.matrix(name, *embedding.shape)
        for start in range(0, embedding.shape[0], _COMPARED_ROWS):
            mine, theirs = (each.read(start, start + _COMPARED_ROWS) for each in (own, embedding))
            if mine.dtype != theirs.dtype or mine.tobytes() != theirs.tobytes():
                return own
        self.sizes.pop(name, None)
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
