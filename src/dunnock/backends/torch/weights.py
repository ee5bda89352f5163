"""A plan's matrices on the device, in floats whatever their format."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dunnock.backends.torch.devices import Device
from dunnock.dtypes import name_of, to_float32
from dunnock.errors import DunnockError
from dunnock.notices import Progress
from dunnock.plan import Floats, Matrix, Plan, Ternary, ops
from dunnock.plan.passes import routers, with_matrices
from dunnock.plan.weights import hollow, unrotate

_CHUNK_WEIGHTS = 1 << 22
_FEWEST_NARROW_ROWS = 32

Stack = tuple[Matrix, ...]


def _stacks(op: ops.Op) -> list[Stack]:
    matrices = ops.matrices_of(op)
    return [matrices] if isinstance(op, ops.Experts) else [(each,) for each in matrices]


class Weights:
    """Each matrix is held once, as one of a stack: `[matrices, rows, columns]`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._homes: weakref.WeakKeyDictionary[Matrix, tuple[Tensor, int]]
        self._homes = weakref.WeakKeyDictionary()

    def upload(self, plan: Plan) -> None:
        """All or none, so that an error which is being handled holds no memory."""
        wanted = self._wanted(plan)
        homes = dict(self._homes)
        total = sum(len(stack) * stack[0].shape[0] * stack[0].shape[1] for stack in wanted)
        with Progress("Loading weights", total) as progress:
            done = 0
            for stack, dtype in wanted.items():
                missing = [each for each in dict.fromkeys(stack) if each not in homes]
                shape = len(missing), *stack[0].shape
                tensor = torch.empty(shape, dtype=dtype, device=self._device.place)
                for index, matrix in enumerate(missing):
                    _fill(tensor[index], matrix)
                    progress.reach(done := done + tensor[index].numel())
                homes |= {each: (tensor, index) for index, each in enumerate(missing)}
        self._homes.update(homes)

    def _wanted(self, plan: Plan) -> dict[Stack, torch.dtype]:
        """Experts come first, so as to lie together. A tied table takes the type of its head."""
        spared, wanted = routers(plan), {}
        for kind in (ops.Experts, ops.Linear, ops.Lookup):
            found = [value.op for value in plan.nested_values if isinstance(value.op, kind)]
            for op, stack in [(each, stack) for each in found for stack in _stacks(each)]:
                if all(matrix in self._homes for matrix in stack) or stack in wanted:
                    continue
                first, dtype = stack[0], self._device.dtype
                if kind is ops.Lookup:  # a table may hold angles or ids, and is never multiplied
                    if isinstance(first, Floats):
                        dtype = getattr(torch, name_of(first.dtype))
                elif kind is ops.Linear and (op in spared or first.shape[0] < _FEWEST_NARROW_ROWS):
                    dtype = torch.float32  # one flipped choice would change a whole token
                wanted[stack] = dtype
        return wanted

    def stacked(self, matrices: Sequence[Matrix]) -> Tensor:
        homes = [self._homes[matrix] for matrix in matrices]
        stack, first = homes[0]
        if all(each is stack and at == index for index, (each, at) in enumerate(homes, first)):
            return stack[first : first + len(homes)]
        return torch.stack([each[at] for each, at in homes])

    def detached(self, plan: Plan) -> Plan:
        hollows = {matrix: hollow(matrix) for matrix in plan.matrices}
        self._homes.update(
            {hollows[each]: self._homes[each] for each in hollows if each in self._homes}
        )
        return with_matrices(plan, hollows)


def _fill(target: Tensor, matrix: Matrix) -> None:
    rows, columns = matrix.shape
    size = max(_CHUNK_WEIGHTS // columns, 1)
    for start in range(0, rows, size):
        floats = torch.from_numpy(np.array(_floats(matrix, start, min(start + size, rows))))
        chunk = floats.to(target.dtype)
        if target.dtype == torch.float16 and (chunk.isinf() & floats.isfinite()).any():
            raise DunnockError(
                "This model has weights that are too large for float16. Use the dtype bfloat16 or "
                "float32."
            )
        target[start : start + size].copy_(chunk)


def _floats(matrix: Matrix, start: int, stop: int) -> NDArray[np.float32]:
    """Trits stay whole, and so are exact in every type. Their scale comes after the product."""
    if isinstance(matrix, Floats | Ternary):
        return to_float32(matrix.read(start, stop))
    stored = matrix.read(start, stop)
    rows = unrotate(stored.codes.astype(np.float32) * stored.scales[:, None], matrix.shape[1])
    # The codes leave rounding errors in these columns, which their huge inputs must not meet.
    rows[:, matrix.kept_columns] = to_float32(stored.kept)
    return rows
