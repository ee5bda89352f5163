"""A mixture of experts that was captured with every expert running, cut down to the chosen ones.

Probing shows which value is a weighted sum of the chosen experts' last linears, and which holds
the weights.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from dunnock.capture.building.builder import Builder, function_of
from dunnock.capture.building.views import VIEWS
from dunnock.capture.fusion.probing import computed
from dunnock.capture.fusion.stacking import Stacker, UnlikeError, require
from dunnock.capture.recording.labels import Array
from dunnock.plan import Plan, Value, ops
from dunnock.plan.evaluate import WithinRow
from dunnock.plan.graph import ancestry

_TIMES_EACH_IS_CHOSEN = 24
_NEGLIGIBLE = 1e-9


def fuse_experts(plan: Plan, builder: Builder) -> Plan:
    tried: set[ops.Op] = set()  # values are made afresh by each rewrite, but ops stay
    while choices := next((x for x in plan.values if _is_choice(x) and x.op not in tried), None):
        tried.add(choices.op)
        with contextlib.suppress(UnlikeError):
            plan = _replaced(plan, *_Mixture(plan, builder, choices).sparse())
    return plan


def _replaced(plan: Plan, old: Value, new: Value) -> Plan:
    """What comes before stays the same objects, as the new value is built on them."""
    changed = {old: new}
    for value in plan.values:
        if any(operand in changed for operand in value.operands):
            operands = tuple(changed.get(operand, operand) for operand in value.operands)
            changed[value] = Value(value.op, operands, value.shape)
    return Plan({name: changed[value] for name, value in plan.outputs.items()})


def _is_choice(value: Value) -> bool:
    op = value.op
    return isinstance(op, ops.TopK) and op.indices and value.size < value.operands[0].size


def _is_cheap(value: Value) -> bool:
    return isinstance(value.op, WithinRow) and not isinstance(value.op, ops.Norm)


class _Mixture:
    def __init__(self, plan: Plan, builder: Builder, choices: Value) -> None:
        self._builder = builder
        self._choices = choices
        self._count = choices.operands[0].size
        self._values = plan.values
        self._cheap = list(filter(_is_cheap, plan.values))
        self._outputs = self._weighed_linears()
        self._fed = {each: frozenset([each]) for each in self._outputs}  # by which outputs

        # Two runs on one random routing: with the experts silent, and each with its own sound.
        self._rows = _TIMES_EACH_IS_CHOSEN * self._count // choices.size
        self._generator = np.random.default_rng(0)
        self._inputs: dict[Value, Array] = {}
        self._sounds = self._generator.normal(size=(self._count, self._outputs[0].size))
        self._silent = {each: np.zeros((1, each.size)) for each in self._outputs}
        self._sounding = dict(zip(self._outputs, self._sounds[:, None], strict=True))
        self._chosen = computed(choices, self._silent, self._leaf)  # [rows, k]

    def sparse(self) -> tuple[Value, Value]:
        """The mixture's value, and its replacement."""
        is_chosen = (self._chosen[:, :, None] == np.arange(self._count)).any(axis=1)
        for mixture in self._sums():
            base = computed(mixture, self._silent, self._leaf).reshape(-1, mixture.size)
            total = computed(mixture, self._sounding, self._leaf).reshape(self._rows, -1) - base
            weights = np.linalg.lstsq(self._sounds.T, total.T)[0].T  # [rows, outputs]
            require(np.allclose(weights @ self._sounds, total, atol=_NEGLIGIBLE))
            same = (is_chosen[:, :, None] == (np.abs(weights) > _NEGLIGIBLE)[:, None]).all(axis=0)
            if (same.sum(axis=0) == 1).all() and (same.sum(axis=1) == 1).all():
                return mixture, self._rebuilt(mixture, same.argmax(axis=1), weights, base)
        raise UnlikeError

    def _leaf(self, value: Value) -> Array | None:
        if _is_cheap(value):
            return None
        if value not in self._inputs:
            drawn = self._generator.normal(0, 2, (self._rows, *value.shape))
            self._inputs[value] = np.zeros(drawn.shape, int) if value.is_integer else drawn
        return self._inputs[value]

    def _weighed_linears(self) -> list[Value]:
        """Those whose results meet the router's, other than by being added to them."""
        router = self._choices
        while _is_cheap(router) and router.operands:
            router = max(
                router.operands, key=lambda x: (not isinstance(x.op, ops.Constant), x.size)
            )
        routed, met = {router}, []
        for value in self._cheap:
            if any(operand in routed for operand in value.operands):
                routed.add(value)
                if function_of(value) != "add" and not isinstance(value.op, VIEWS):
                    # What a select falls back on is the sum so far, which may be a shared expert.
                    operands = value.operands[:2]
                    others = [self._builder.elements(x) for x in operands if x not in routed]
                    met += [x for each in others for x, _, _ in self._builder.sources(each)]
        outputs = [x for x in dict.fromkeys(met) if isinstance(x.op, ops.Linear)][: self._count]
        require(len(outputs) == self._count and len({each.size for each in outputs}) == 1)
        require(outputs[0].size >= self._count)  # or their weights could not be told apart
        return outputs

    def _sums(self) -> Iterator[Value]:
        """The values that are as wide as an expert, and are all that is read of any."""
        for value in self._cheap:
            if fed := frozenset().union(*(self._fed.get(x, ()) for x in value.operands)):
                self._fed[value] = fed
                complete = len(fed) == self._count and value.size == self._outputs[0].size
                if complete and self._is_only_way_out(value):
                    yield value

    def _is_only_way_out(self, value: Value) -> bool:
        within = {each for each in ancestry([value]) if each in self._fed}
        read = {x for each in self._values if each not in within for x in each.operands}
        return read & within <= {value}

    def _rebuilt(self, mixture: Value, order: Array, weights: Array, base: Array) -> Value:
        """`order` gives each expert's place among the outputs."""
        builder = self._builder
        before = {x: y for x, y in self._silent.items() if x not in self._fed and not x.is_integer}
        shares = self._shares(np.take_along_axis(weights[:, order], self._chosen, 1), before)
        each = Stacker(builder, self._choices).stacked(tuple(self._outputs[n] for n in order))
        terms = builder.apply("multiply", each, builder.reshape(shares, (self._choices.size, 1)))
        sparse = builder.reduce("sum", builder.gathered(builder.elements(terms).T))
        sparse = builder.reshape(sparse, mixture.shape)
        if not base.any():
            return sparse
        for value, array in before.items():  # a shared expert, or the residual stream
            if value.size == mixture.size and np.allclose(array.reshape(len(array), -1), base):
                return builder.apply("add", builder.reshape(value, mixture.shape), sparse)
        raise UnlikeError

    def _shares(self, weights: Array, known: dict[Value, Array]) -> Value:
        """The value that holds these weights `[rows, k]`, in order of choice or of expert."""
        builder, choices = self._builder, self._choices
        if np.allclose(weights, weights[0, 0]):
            return builder.constant(np.full(choices.size, weights[0, 0]))
        for value, array in reversed(known.items()):
            if value.size not in (choices.size, self._count) or len(array) != self._rows:
                continue
            own = array.reshape(self._rows, -1)
            if by_expert := value.size == self._count:
                own = np.take_along_axis(own, self._chosen, 1)
            factor = weights[0, 0] / own[0, 0] if own[0, 0] else 0
            if np.allclose(own * factor, weights, atol=_NEGLIGIBLE):
                if by_expert:
                    value = builder.make(ops.Pick(), [value, choices], choices.shape)
                return builder.apply("multiply", value, builder.constant(factor))
        raise UnlikeError
