"""A mixture of experts that was captured with every expert running, cut down to the chosen ones.

Probing shows that the mixture is a weighted sum of the chosen experts' last linears, and which
value holds the weights. Experts of one structure then become one chain of `Experts` ops.
"""

import numpy as np

from dunnock.capture.building.builder import Builder, function_of
from dunnock.capture.building.views import VIEWS
from dunnock.capture.fusion.probing import computed
from dunnock.capture.recording.labels import Array
from dunnock.plan import Plan, Value, ops
from dunnock.plan.evaluate import WithinRow

_TIMES_EACH_IS_CHOSEN = 24
_NEGLIGIBLE = 1e-9


class _UnlikeError(Exception):
    """The experts are not of one structure, or the mixture is not their weighted sum."""


def fuse_experts(plan: Plan, builder: Builder) -> Plan:
    tried: set[ops.Op] = set()
    while choices := next((x for x in plan.values if _is_choice(x) and x.op not in tried), None):
        tried.add(choices.op)
        try:
            mixture, sparse = _Mixture(plan, builder, choices).sparse()
        except _UnlikeError:
            continue
        plan = plan.rewritten(lambda old, new: sparse if old is mixture else new)  # noqa: B023
    return plan


def _is_choice(value: Value) -> bool:
    return (
        isinstance(value.op, ops.TopK) and value.op.indices and value.size < value.operands[0].size
    )


def _is_cheap(value: Value) -> bool:
    return isinstance(value.op, WithinRow) and not isinstance(value.op, ops.Norm)


def _require(condition: object) -> None:
    if not condition:
        raise _UnlikeError


class _Mixture:
    def __init__(self, plan: Plan, builder: Builder, choices: Value) -> None:
        self._plan = plan
        self._builder = builder
        self._choices = choices
        self._count = choices.operands[0].size
        self._stacked: dict[tuple[Value, ...], Value] = {}

    def sparse(self) -> tuple[Value, Value]:
        """The mixture's value, and its replacement."""
        builder, k = self._builder, self._choices.size
        outputs, mixture = self._outputs()
        rows = _TIMES_EACH_IS_CHOSEN * self._count // k
        generator = np.random.default_rng(0)
        inputs: dict[Value, Array] = {}

        def leaf(value: Value) -> Array | None:
            if _is_cheap(value):
                return None
            drawn = generator.normal(0, 2, (rows, *value.shape))
            return inputs.setdefault(
                value, np.zeros(drawn.shape, int) if value.is_integer else drawn
            )

        results = generator.normal(size=(self._count, mixture.size))
        silent = {each: np.zeros((1, each.size)) for each in outputs}
        base = computed(mixture, silent, leaf).reshape(-1, mixture.size)
        sounding = {each: result[None] for each, result in zip(outputs, results, strict=True)}
        total = computed(mixture, sounding, leaf).reshape(rows, -1) - base
        weights = np.linalg.lstsq(results.T, total.T)[0].T  # [rows, experts]
        _require(np.allclose(weights @ results, total, atol=_NEGLIGIBLE))

        chosen = computed(self._choices, silent, leaf)  # [rows, k]
        is_chosen = (chosen[:, :, None] == np.arange(self._count)).any(axis=1)
        matches = (is_chosen[:, :, None] == (np.abs(weights) > _NEGLIGIBLE)[:, None]).all(axis=0)
        _require((matches.sum(axis=0) == 1).all() and (matches.sum(axis=1) == 1).all())
        order = matches.argmax(axis=1)  # each expert's place among the outputs

        before = {
            x: array for x, array in silent.items() if x not in self._fed and not x.is_integer
        }
        shares = self._shares(np.take_along_axis(weights[:, order], chosen, 1), chosen, before)
        each = self._merged(tuple(outputs[place] for place in order))
        terms = builder.elements(builder.apply("multiply", each, builder.reshape(shares, (k, 1))))
        sparse = builder.reduce("sum", builder.gathered(terms.T))
        if base.any():
            same = (
                x for x, array in before.items() if x.size == mixture.size and _equal(array, base)
            )
            _require(addend := next(same, None))
            sparse = builder.apply("add", builder.reshape(addend, sparse.shape), sparse)  # type: ignore[arg-type]
        return mixture, builder.reshape(sparse, mixture.shape)

    def _outputs(self) -> tuple[list[Value], Value]:
        """The linears that the router's results weigh, and the first value that has them all."""
        router = self._choices
        while _is_cheap(router) and router.operands:
            router = max(
                router.operands, key=lambda x: (not isinstance(x.op, ops.Constant), x.size)
            )
        routed, outputs = {router}, []
        self._fed: dict[Value, frozenset[Value]] = {}  # the outputs that each value depends on
        for value in filter(_is_cheap, self._plan.values):
            if any(operand in routed for operand in value.operands):
                routed.add(value)
                if function_of(value) != "add" and not isinstance(value.op, VIEWS):
                    others = [self._builder.elements(x) for x in value.operands if x not in routed]
                    sources = [x for each in others for x, _, _ in self._builder.sources(each)]
                    outputs += [x for x in sources if type(x.op) is ops.Linear and x not in outputs]
        outputs = list(dict.fromkeys(outputs))[: self._count]
        _require(len(outputs) == self._count and len({each.size for each in outputs}) == 1)
        self._fed.update((each, frozenset([each])) for each in outputs)
        for value in filter(_is_cheap, self._plan.values):
            if fed := frozenset().union(*(self._fed.get(x, ()) for x in value.operands)):
                self._fed[value] = fed
                if len(fed) == self._count and value.size == outputs[0].size >= self._count:
                    return outputs, value
        raise _UnlikeError

    def _shares(self, weights: Array, chosen: Array, known: dict[Value, Array]) -> Value:
        """The value that holds these weights `[rows, k]`, in order of choice or of expert."""
        builder = self._builder
        if np.allclose(weights, weights[0, 0]):
            return builder.constant(np.full(weights.shape[1], weights[0, 0]))
        for value, array in reversed(known.items()):
            if value.size not in (self._choices.size, self._count) or len(array) != len(weights):
                continue
            own = array.reshape(len(weights), -1)
            if by_expert := value.size == self._count:
                own = np.take_along_axis(own, chosen, 1)
            factor = weights[0, 0] / own[0, 0] if own[0, 0] else 0
            if np.allclose(own * factor, weights, atol=_NEGLIGIBLE):
                if by_expert:
                    value = builder.make(ops.Pick(), [value, self._choices], self._choices.shape)
                return builder.apply("multiply", value, builder.constant(factor))
        raise _UnlikeError

    def _merged(self, values: tuple[Value, ...]) -> Value:
        """`[k, *shape]`: the chosen experts' own, or `[1, *shape]` if they all share one value."""
        if values not in self._stacked:
            self._stacked[values] = self._merge(values)
        return self._stacked[values]

    def _merge(self, values: tuple[Value, ...]) -> Value:
        builder, first, k = self._builder, values[0], self._choices.size
        op = first.op
        _require(all(type(x.op) is type(op) and x.shape == first.shape for x in values))
        if all(each is first for each in values):
            return builder.reshape(first, (1, *first.shape))
        if isinstance(op, ops.Constant):
            table = np.stack([x.op.array.ravel() for x in values if isinstance(x.op, ops.Constant)])
            rows = builder.lookups(table, builder.apply("to_float", self._choices))
            return builder.reshape(rows, (k, *first.shape))
        _require(first.operands and len({len(each.operands) for each in values}) == 1)
        operands = [self._merged(each) for each in zip(*(x.operands for x in values), strict=True)]
        if isinstance(op, ops.Linear):
            linears = [each.op for each in values if isinstance(each.op, ops.Linear)]
            forms = {
                (x.matrix.shape, getattr(x.matrix, "dtype", None), x.bias is None) for x in linears
            }
            _require(len(forms) == 1)
            biases = [each.bias for each in linears if each.bias is not None]
            experts = ops.Experts(
                tuple(x.matrix for x in linears), np.stack(biases) if biases else None
            )
            (x,) = operands
            x = builder.reshape(x, x.shape[1:]) if x.shape[0] == 1 else x
            return Value(experts, (x, self._choices), (k, first.size))
        _require(all(_same_settings(op, each.op) for each in values))
        if isinstance(op, VIEWS):
            flat = [
                np.broadcast_to(builder.elements(x), (k, *x.shape[1:])).reshape(k, -1)
                for x in operands
            ]
            elements = np.concatenate(flat, axis=1)
            elements = elements[:, np.array(op.indices)] if isinstance(op, ops.Take) else elements
            return builder.gathered(elements.reshape(k, *first.shape))
        _require(isinstance(op, ops.Map | ops.Norm | ops.Reduce | ops.Softmax))
        if isinstance(op, ops.Map):
            rank = 1 + len(first.shape)
            operands = [
                builder.reshape(x, (x.shape[0], *(1,) * (rank - len(x.shape)), *x.shape[1:]))
                for x in operands
            ]
        return Value(op, tuple(operands), (max(x.shape[0] for x in operands), *first.shape))


def _equal(a: Array, b: Array) -> bool:
    return bool(np.allclose(a.reshape(len(a), -1), b, atol=_NEGLIGIBLE))


def _same_settings(a: ops.Op, b: ops.Op) -> bool:
    return all(
        np.array_equal(x, y) if isinstance(x, np.ndarray) else x == y
        for x, y in zip(vars(a).values(), vars(b).values(), strict=True)
    )
