"""A plan to a native program: where each value lives, and which rows need it."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence

from dunnock import _native
from dunnock._native import Slot
from dunnock.backends.native.emitter import Emitter, in_whole_panels, resized
from dunnock.backends.native.packing import Packed
from dunnock.plan import Layout, Plan, Value, apply, ops
from dunnock.plan.graph import ancestry


def lower(plan: Plan, isa: _native.Isa, packed: Packed) -> _native.Program:
    lowering = _Lowering(isa, plan.layout, packed)
    program = lowering.emitter.program
    # Only what reaches the cache matters in a row whose outputs nobody wants. That spares
    # most of a prompt the head and nearly all of the last layer.
    for_every_row = set(ancestry(each for value in plan.values for each in _cached(value)))
    outputs: dict[Value, list[Slot]] = defaultdict(list)
    for name, value in plan.outputs.items():
        outputs[value].append(program.output(name, value.size))
    homes = {value: slots[0] for value, slots in outputs.items() if value not in for_every_row}
    for linear, output in _made_in_place(plan).items():
        if linear not in for_every_row:
            homes[linear] = homes[output]
    lowering.add(plan.values, outputs, homes, for_every_row)
    return program


def _lower_body(
    body: Plan, operands: Sequence[Value], isa: _native.Isa, packed: Packed
) -> _native.Program:
    if any(isinstance(each.op, ops.NotInBodies) for each in body.values):
        raise ValueError("a scan's body holds no input, attention, shift or scan")
    result, state = body.outputs["result"], body.outputs["state"]
    lowering = _Lowering(isa, Layout(()), packed)
    state_port, *ports, result_port = (
        lowering.emitter.port(each.size) for each in (state, *operands, result)
    )
    lowering.ports = [state_port, *ports]
    values = ancestry([result, state])
    if (maker := _maker(state)) and _overwrites_safely(maker, values):
        state = maker
    else:
        values.append(state := apply("copy", state))
    homes = {maker: result_port} if (maker := _maker(result)) else {}
    lowering.add(values, {result: [result_port]}, homes | {state: state_port}, set(values))
    return lowering.emitter.program


def _maker(output: Value) -> Value | None:
    """The value that a body's output is, views aside, if its op can write straight to a port."""
    maker = _owner(output)
    cannot = isinstance(maker.op, ops.Linear | ops.Experts | ops.Port | ops.Constant)
    return None if cannot or maker.size != output.size else maker


def _overwrites_safely(maker: Value, values: list[Value]) -> bool:
    """Whether a body's new state can be computed straight over the old."""

    def is_old(value: Value) -> bool:
        return isinstance(op := _owner(value).op, ops.Port) and op.number == 0

    later = values[values.index(maker) + 1 :]
    if any(is_old(each) for value in later for each in (value, *value.operands)):
        return False
    # A map reads each element just before it writes it.
    return all(
        isinstance(maker.op, ops.Map) and each.size == maker.size
        for each in maker.operands
        if is_old(each)
    )


def _view_offset(value: Value) -> int | None:
    """Where the value lies within its operand, if it needs no room of its own."""
    if isinstance(value.op, ops.Reshape):
        return 0
    if isinstance(value.op, ops.Take) and isinstance(indices := value.op.indices, range):
        return indices.start if indices.step == 1 else None
    return None


def _owner(value: Value) -> Value:
    while _view_offset(value) is not None:
        value = value.operands[0]
    return value


def _cached(value: Value) -> tuple[Value, ...]:
    """What the value's op needs from every row, to keep the cache up to date."""
    if isinstance(value.op, ops.Scan):
        return (value,)
    if isinstance(value.op, ops.Attention):
        return value.operands[1:]
    return value.operands if isinstance(value.op, ops.Shift) else ()


def _made_in_place(plan: Plan) -> dict[Value, Value]:
    """Linears that only an elementwise output reads, such as a head under a cap, and that output.

    They are written straight into it, which keeps a vocabulary's width out of every row's frame.
    """
    readers = Counter([*plan.outputs.values(), *(each for v in plan.values for each in v.operands)])
    places = {}
    for output in plan.outputs.values():
        if isinstance(output.op, ops.Map):
            linears = (each for each in output.operands if isinstance(each.op, ops.Linear))
            alone = [each for each in linears if readers[each] == 1 and each.size == output.size]
            places.update(dict.fromkeys(alone[:1], output))
    return places


class _Lowering:
    def __init__(self, isa: _native.Isa, layout: Layout, packed: Packed) -> None:
        self.emitter = Emitter(isa, layout, packed)
        self.ports: list[Slot] = []  # that a body may read
        self._isa = isa
        self._packed = packed
        self._slots: dict[Value, Slot] = {}

    def add(
        self,
        values: list[Value],
        outputs: Mapping[Value, list[Slot]],
        homes: Mapping[Value, Slot],
        for_every_row: Container[Value],
    ) -> None:
        """A value is computed in its home if it has one, and copied to any other output."""
        last_reader = {_owner(each): value for value in values for each in value.operands}
        for value in values:
            if isinstance(value.op, ops.Port):
                self._slots[value] = self._port(value.op.number, value.size)
            elif (offset := _view_offset(value)) is not None:
                if not 0 <= offset <= value.operands[0].size - value.size:
                    raise ValueError("a view lies outside its operand")
                self._slots[value] = resized(self._slot(value.operands[0]), value.size, offset)
            elif not isinstance(value.op, ops.Constant):
                self._slots[value] = homes.get(value) or self._allocate(value)
                self._emit(value, wanted_only=value not in for_every_row)
            for output in outputs.get(value, ()):
                if (self._slot(value).space, self._slot(value).offset) != (output.space, 0):
                    self.emitter.copy(self._slot(value), output, wanted_only=True)
            for owner in {_owner(each) for each in value.operands}:
                if last_reader[owner] is value:
                    self.emitter.frame.free(self._slots[owner])

    def _emit(self, value: Value, wanted_only: bool) -> None:
        operands, output = [self._slot(each) for each in value.operands], self._slots[value]
        if not isinstance(value.op, ops.Scan):
            self.emitter.emit(value, operands, output, wanted_only)
            return
        body = _lower_body(value.op.body, value.operands, self._isa, self._packed)
        self.emitter.program.label("scan")
        self.emitter.program.scan(body, value.op.state, operands, output)

    def _port(self, number: int, size: int) -> Slot:
        if not 0 <= number < len(self.ports) or self.ports[number].width != size:
            raise ValueError("a port must stand for its scan's state or for one of its operands")
        return self.ports[number]

    def _allocate(self, value: Value) -> Slot:
        padded = in_whole_panels(value.size) if isinstance(value.op, ops.Linear) else value.size
        return resized(self.emitter.frame.allocate(padded), value.size)

    def _slot(self, value: Value) -> Slot:
        if value not in self._slots and isinstance(value.op, ops.Constant):
            self._slots[value] = self.emitter.constant(value.op.array)
        return self._slots[value]
