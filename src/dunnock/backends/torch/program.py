"""A plan as a list of PyTorch calls, none of which waits for the device."""

import functools
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from dunnock.backends.torch import attention, products, rowwise
from dunnock.backends.torch.devices import Device
from dunnock.backends.torch.frames import Batch, Frame, Kernel
from dunnock.backends.torch.turning import Turns
from dunnock.backends.torch.weights import Weights
from dunnock.plan import Matrix, Plan, Ternary, Value, ops
from dunnock.plan.graph import ancestry

FAULT = None
"""The key of a further output, `[1, 1]`, which is not 0 if an index lay outside its table."""

_NEEDS_EVERY_ROW = ops.Input | ops.Attention | ops.Shift | ops.Scan | ops.Turn


class _Calls:
    """Kernels in order, each named by its value or by some other key."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, tuple[Kernel, Sequence[Hashable]]] = {}
        self.kept: Iterable[Hashable] = ()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._calls

    def add(self, key: Hashable, kernel: Kernel, operands: Sequence[Hashable]) -> Hashable:
        self._calls.setdefault(key, (kernel, operands))
        return key

    @functools.cached_property
    def _steps(self) -> list[tuple[Hashable, Kernel, Sequence[Hashable], set[Hashable]]]:
        last = {each: key for key, (_, operands) in self._calls.items() for each in operands}
        last.update(dict.fromkeys(self.kept))
        return [
            (key, kernel, operands, {each for each in operands if last[each] is key})
            for key, (kernel, operands) in self._calls.items()
        ]

    def run(self, frame: Frame, tensors: dict[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        """Frees each result after its last use, unless it is kept."""
        for key, kernel, operands, spent in self._steps:
            tensors[key] = kernel(frame, *[tensors[each] for each in operands])
            for each in spent:
                del tensors[each]
        return tensors


class Program:
    """What feeds the cache runs on every row. The rest, the head above all, on the wanted ones."""

    def __init__(self, plan: Plan, device: Device, weights: Weights) -> None:
        lowering = _Lowering(plan, device, weights)
        early = set(ancestry(each for each in plan.values if isinstance(each.op, _NEEDS_EVERY_ROW)))
        late = [value for value in plan.values if value not in early]
        read = [*(each for value in late for each in value.operands), *plan.outputs.values()]
        self._handed_on = [each for each in dict.fromkeys(read) if each in early]
        self._early = lowering.calls([x for x in plan.values if x in early], self._handed_on)
        self._late = lowering.calls(late, plan.outputs.values())
        self._outputs = dict(plan.outputs)
        self.sizes: dict[str | None, int] = {name: x.size for name, x in plan.outputs.items()}
        if lowering.checks_indices:
            self.sizes[FAULT] = 1
        self.limits, self.turns = lowering.limits, lowering.turns
        self.mask_words = lowering.mask_words
        self.causal_only = plan.causal_only
        self.appetite = attention.appetite_of(plan)

    def run(self, batch: Batch, wanted: Tensor | None = None) -> dict[str | None, Tensor]:
        """Each output as `[rows, size]`, for the rows at these indices or else for all."""
        frame = Frame(batch, batch.live.flatten(), batch.inputs.get("masks"))
        tensors = self._early.run(frame, {})
        outputs: dict[str | None, Tensor] = {}
        if wanted is None or len(wanted):
            if wanted is not None:
                frame = frame.select(wanted)
                tensors = {each: tensors[each].index_select(0, wanted) for each in self._handed_on}
            tensors = self._late.run(frame, tensors)
            for name, value in self._outputs.items():
                outputs[name] = tensors[value].reshape(frame.rows, -1).float()
        if batch.faults:
            outputs[FAULT] = torch.stack(batch.faults).any().float().view(1, 1)
        return outputs


class _Lowering:
    def __init__(self, plan: Plan, device: Device, weights: Weights) -> None:
        self._device, self._weights = device, weights
        self._narrow = _read_only_by_linears(plan)
        self.turns = Turns()
        self.checks_indices = False
        self.mask_words = 0  # that cover the vocabulary of a head that rescores
        self.limits = {"token": sys.maxsize, "position": sys.maxsize}
        """What the host must keep each input below, as tables are read by them unchecked."""

    def calls(self, values: Iterable[Value], kept: Iterable[Value]) -> _Calls:
        calls = _Calls()
        calls.kept = list(kept)
        for value in values:
            if not isinstance(value.op, ops.Port):
                calls.add(value, *self._call(value, calls))
        return calls

    def _call(self, value: Value, calls: _Calls) -> tuple[Kernel, Sequence[Hashable]]:
        """A kernel and its operands. Work that several values share gets a call of its own."""
        device, operands = self._device, value.operands
        match op := value.op:
            case ops.Input(name="token"):
                return lambda frame: frame.batch.tokens.flatten(), ()
            case ops.Input():
                return lambda frame: frame.batch.positions.flatten(), ()
            case ops.Lookup():
                (table,) = self._weights.stacked([op.matrix])
                index = self._index(operands[0], len(table), calls)
                return lambda _, rows: table.index_select(0, rows.flatten()).float(), [index]
            case ops.Linear():
                return self._linear(op, value), operands
            case ops.Experts():
                choices = self._index(operands[1], len(op.matrices), calls)
                kernel = products.experts(op, self._weights.stacked(op.matrices), device)
                return kernel, [operands[0], choices]
            case ops.Pick():
                indices = self._index(operands[1], operands[0].size, calls)
                return rowwise.within_row(value, device), [operands[0], indices]
            case ops.TopK():
                order, k = calls.add(("order", *operands), rowwise.ranking, operands), value.size
                if op.indices:
                    return lambda _, order: order[:, :k], [order]
                return lambda _, x, order: x.gather(1, order[:, :k]), [*operands, order]
            case ops.Rope():
                x, cos, sin = operands
                settings = op, x.shape[-1], cos.size, device
                if (key := ("factors", op.adjacent, x.shape[-1], cos, sin)) not in calls:
                    calls.add(key, rowwise.rope_factors(*settings), [cos, sin])
                return rowwise.rope(*settings), [x, key]
            case ops.Attention():
                for table in op.scoring.tables if op.scoring else ():
                    if table.ndim == 3:
                        self._limit("position", min(table.shape[1:]))
                narrow = value in self._narrow
                return attention.attention(op, value, device, may_stay_narrow=narrow), operands
            case ops.Shift():
                written = calls.add(op.channel, attention.remembering(op.channel), operands)
                return attention.shift(op, value), [written]
            case ops.Scan():
                return self._scan(op, value), operands
            case ops.Turn():
                return self.turns.kernel(op, value, device), operands
            case _:
                return rowwise.within_row(value, device), operands

    def _linear(self, op: ops.Linear, value: Value) -> Kernel:
        is_bounded = isinstance(_viewed(value.operands[0]).op, ops.Norm)

        def by(matrix: Matrix) -> Kernel:
            (weights,) = self._weights.stacked([matrix])
            return products.linear(matrix, weights, op.bias, self._device, is_bounded=is_bounded)

        if isinstance(op, ops.Head) and op.exact:
            self.mask_words = max(self.mask_words, -(-value.size // 32))
            return products.rescoring(by(op.matrix), by(op.exact), self._device)
        return by(op.matrix)

    def _limit(self, name: str, count: int) -> None:
        self.limits[name] = min(self.limits[name], count)

    def _index(self, index: Value, count: int, calls: _Calls) -> Hashable:
        source = _viewed(index)
        match op := source.op:
            case ops.Input():
                self._limit(op.name, count)
                return index
            case ops.TopK() if source.operands[0].size <= count:
                return index
            case ops.Hash() if op.modulus < count:
                return index
        self.checks_indices = True
        return calls.add((index, count), lambda frame, x: frame.checked(x, count), [index])

    def _scan(self, op: ops.Scan, value: Value) -> Kernel:
        result, new_state = op.body.outputs["result"], op.body.outputs["state"]
        body = self.calls(op.body.values, [result, new_state])
        ports = {x: x.op.number for x in op.body.values if isinstance(x.op, ops.Port)}

        def run(frame: Frame, *operands: Tensor) -> Tensor:
            batch = frame.batch
            sequences, tokens, _ = batch.shape
            states = batch.states[op.state]
            state = states.index_select(0, batch.slots).masked_fill_(batch.start == 0, 0)
            by_token = [each.unflatten(0, (sequences, tokens)).unbind(1) for each in operands]
            results = []
            for live, *own in zip(batch.live.unbind(1), *by_token, strict=True):
                given = [state, *own]
                tensors = body.run(
                    Frame(batch, live),
                    {port: given[n].reshape(sequences, *port.shape) for port, n in ports.items()},
                )
                results.append(tensors[result])
                after = tensors[new_state].reshape(sequences, -1)
                # A short prompt's state must outlast its padding. All else pads whole sequences.
                is_ragged = tokens > 1 and sequences > 1
                state = torch.where(live[:, None], after, state) if is_ragged else after
            states.index_copy_(0, batch.slots, state)
            joined = results[0] if tokens == 1 else torch.stack(results, 1)
            return joined.reshape(-1, *value.shape)

        return run


def _viewed(value: Value) -> Value:
    while isinstance(value.op, ops.Reshape | ops.Take):
        value = value.operands[0]
    return value


def _read_only_by_linears(plan: Plan) -> set[Value]:
    """Values that may stay in 16 bits, as they would only be narrowed again."""
    readers: Mapping[Value, list[Value]] = defaultdict(list)
    found: set[Value] = set()
    for value in reversed(plan.values):
        if value not in plan.outputs.values() and all(
            (isinstance(each.op, ops.Linear) and not isinstance(each.op.matrix, Ternary))
            or (isinstance(each.op, ops.Reshape) and each in found)
            for each in readers[value]
        ):
            found.add(value)
        for operand in value.operands:
            readers[operand].append(value)
    return found
