"""The pass that adds DRuGS: a `Turn` wherever the structure of a plan shows a site.

H is the input of an attention's projections. Only they see it turned: neither the residual stream
does, nor an MLP that shares the input or has been fused into the same matrix.

Q is each head's query, as the attention reads it. Turning it before its rotary embedding would
give just the same distribution, because no rotation changes that of a Gaussian direction.

A is each head's output. Where a head combines several attentions, it is their combination.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable

import dunnock.plan.ops as ops
from dunnock.plan.graph import Plan, Value
from dunnock.plan.turning import Kind, Site

_Product = ops.Linear | ops.Experts
_View = ops.Reshape | ops.Take


def perturb(plan: Plan) -> tuple[Plan, tuple[Site, ...]]:
    """The plan with its turns, and the sites that they number. It shares weights and cache layout.

    Nothing is fused afresh, so without noise every output keeps its bits.
    """
    structure = _Structure(plan)
    turns = _Turns(structure)
    made: dict[Value, Value] = {}
    dosed: dict[Value, Value] = {}  # each projection again, of its turned input
    for value in plan.values:
        operands = [
            dosed[each] if each in dosed and structure.reads_dosed(value, each) else made[each]
            for each in value.operands
        ]
        layer = structure.layers[value]
        if value in structure.projections:
            turned = turns.of_input(value.operands[0], made, layer)
            dosed[value] = Value(value.op, (turned, *operands[1:]), value.shape)
        if isinstance(op := value.op, ops.Attention) and value.operands[0] in structure.of_text:
            terms = op.scoring.terms if op.scoring else 0
            operands[0] = turns.of_heads(operands[0], "Q", layer, terms)
        made[value] = Value(op, tuple(operands), value.shape)
        if value in structure.head_outputs:
            made[value] = turns.of_heads(made[value], "A", structure.head_outputs[value])
    outputs = {name: made[value] for name, value in plan.outputs.items()}
    return dataclasses.replace(plan, outputs=outputs), tuple(turns.sites)


class _Structure:
    """The parts of a plan, known only by what reads what."""

    def __init__(self, plan: Plan) -> None:
        self.layers: dict[Value, int] = {}  # the longest chain of attentions before each value
        self.of_text: set[Value] = set()  # what depends on the tokens
        self._readers: dict[Value, set[Value]] = defaultdict(set)
        for value in plan.values:
            self.layers[value] = max(
                (self.layers[each] + _attends(each) for each in value.operands), default=0
            )
            is_token = isinstance(value.op, ops.Input) and value.op.name == "token"
            if is_token or self.of_text.intersection(value.operands):
                self.of_text.add(value)
            for operand in value.operands:
                self._readers[operand].add(value)
        attentions = [value for value in plan.values if _attends(value)]
        self.layer_count = max((self.layers[each] + 1 for each in attentions), default=0)
        self.head_outputs = {self._head_output(each): self.layers[each] for each in attentions}
        self._stream = self._residual_stream(plan)
        # Each projection, and those of its readers that lead to an attention.
        self.projections: dict[Value, set[Value]] = defaultdict(set)
        for attention in attentions:
            for nearest in self._products_before(attention, attention.operands)[0]:
                for product, reader in self._outermost(*nearest) or [nearest]:
                    self.projections[product].add(reader)
        self.inputs = {product.operands[0] for product in self.projections}

    def reads_dosed(self, reader: Value, projection: Value) -> bool:
        """Queries, keys and values are dosed for all who read them. The rest of a matrix is not."""
        leading = self.projections[projection]
        if reader in leading:
            return True
        dosed = {row for each in leading for row in _rows_read(each, projection)}
        return reader not in self._stream and dosed.issuperset(_rows_read(reader, projection))

    def _residual_stream(self, plan: Plan) -> set[Value]:
        """What reaches the outputs through no attention, and no weights that can be bypassed."""
        stream, pending = set(), set(plan.outputs.values())
        for value in reversed(plan.values):
            if value in pending:
                pending.remove(value)
                stream.add(value)
                is_branch = pending and isinstance(value.op, _Product | ops.Scan)
                if not is_branch and not _attends(value):
                    pending |= self.of_text.intersection(value.operands)
        return stream

    def _products_before(
        self, start: Value, operands: Iterable[Value]
    ) -> tuple[list[tuple[Value, Value]], bool]:
        """The nearest in its layer, each with its reader, and whether the stream is as near."""
        found, meets_stream = [], False
        pending, seen = [(operand, start) for operand in operands], set()
        while pending:
            value, reader = pending.pop()
            in_layer = self.layers[value] == self.layers[start] and not _attends(value)
            is_sliced = isinstance(value.op, _Product) and isinstance(reader.op, ops.Take)
            if value in self._stream and not is_sliced:
                meets_stream = True
            elif in_layer and value in self.of_text:
                if isinstance(value.op, _Product):
                    found.append((value, reader))
                elif value not in seen:
                    seen.add(value)
                    pending += [(operand, value) for operand in value.operands]
        return found, meets_stream

    def _outermost(self, product: Value, reader: Value) -> list[tuple[Value, Value]]:
        """Where a chain of products leaves the stream, as in latent attention. It may never."""
        earlier, meets_stream = self._products_before(product, product.operands[:1])
        if meets_stream:
            return [(product, reader)]
        return [first for each in earlier for first in self._outermost(*each)]

    def _head_output(self, attention: Value) -> Value:
        """The attention, or a map that only weighs it against others: a difference, say."""
        if len(readers := self._readers[attention]) != 1:
            return attention
        (reader,) = readers
        if not isinstance(reader.op, ops.Map):
            return attention
        terms = [each for each in reader.operands if _attends(each)]
        factors = [each for each in reader.operands if each in self.of_text and each not in terms]
        combines = len(terms) > 1 and all(self._readers[each] == readers for each in terms)
        return (
            reader if combines and all(each.size < reader.size for each in factors) else attention
        )


class _Turns:
    """Makes each turn once, and numbers sites and heads as they come."""

    def __init__(self, structure: _Structure) -> None:
        self.sites: dict[Site, int] = {}
        self._structure = structure
        self._heads: Counter[Site] = Counter()
        self._made: dict[tuple[Value, Site], Value] = {}

    def of_input(self, x: Value, made: dict[Value, Value], layer: int) -> Value:
        """`x` is of the plain plan. A gate that reads part of an input reads part of its turn."""
        if isinstance(x.op, _View) and x.operands[0] in self._structure.inputs:
            return Value(x.op, (self.of_input(x.operands[0], made, layer),), x.shape)
        return self.of_heads(made[x], "H", layer)

    def of_heads(self, x: Value, kind: Kind, layer: int, spared: int = 0) -> Value:
        if not x.shape or x.shape[-1] - spared < 2:  # one number has nowhere to turn
            return x
        site = Site(kind, layer / self._structure.layer_count)
        if (x, site) not in self._made:
            number = self.sites.setdefault(site, len(self.sites))
            self._made[x, site] = Value(ops.Turn(number, self._heads[site], spared), (x,), x.shape)
            # Projections that each prepare the input in their own way still share one draw.
            self._heads[site] += 0 if kind == "H" else x.size // x.shape[-1]
        return self._made[x, site]


def _attends(value: Value) -> bool:
    return isinstance(value.op, ops.Attention)


def _rows_read(reader: Value, product: Value) -> Iterable[int]:
    return reader.op.indices if isinstance(reader.op, ops.Take) else range(product.size)
