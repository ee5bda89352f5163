"""The trace's nodes to values. What reads an earlier position becomes a shift, or a scan."""

import functools
from collections import defaultdict
from collections.abc import Collection

import networkx
import numpy as np

from dunnock.capture.building.builder import Builder
from dunnock.capture.building.operands import value_of, ways_of
from dunnock.capture.building.scans import History, scanned
from dunnock.capture.recording.labels import Array
from dunnock.capture.recording.trace import Node, Operand, Trace
from dunnock.capture.refusal import Refusal, irregular
from dunnock.plan import Value, ops


def lower(trace: Trace, builder: Builder) -> Value:
    if trace.refusal is not None:
        raise trace.refusal
    return _Lowering(trace, builder).logits()


class _Lowering:
    def __init__(self, trace: Trace, builder: Builder) -> None:
        self._trace = trace
        self._builder = builder
        self._reads: dict[Node, list[tuple[Node, int, Array]]] = {}  # whom, how far back, and what
        self._elements: dict[Node, Array] = {}
        self._histories: dict[Node, History] = {}  # of the scan that is being built
        self._delayed: dict[Node, History] = {}
        self._output = trace.add_node(0, [trace.logits], lambda _, values: values[0])

        self._graph = networkx.DiGraph()
        pending = [self._output]
        while pending:
            if (node := pending.pop()) not in self._reads:
                self._reads[node] = self._reads_of(node)
                self._graph.add_node(node)
                for source, _, _ in self._reads[node]:
                    self._graph.add_edge(source, node)
                    pending.append(source)
        self._readers: dict[Node, list[tuple[Node, int, Array]]] = defaultdict(list)
        for node, reads in self._reads.items():
            for source, distance, indices in reads:
                self._readers[source].append((node, distance, indices))
        # A recurrent model keeps its few earlier rows as state too, so that it needs no pages.
        self._keeps_state = not any(node.attends for node in self._reads) and (
            not networkx.is_directed_acyclic_graph(self._graph)
        )

    def _reads_of(self, node: Node) -> list[tuple[Node, int, Array]]:
        try:
            pieces = [way[0] for operand in node.operands for way in ways_of(operand)]
        except Refusal as refusal:
            raise refusal.at(node.site) from None
        return [
            (source, int(distance), piece.columns[own & (piece.back == distance)] - source.first)
            for piece in pieces
            for source, own in self._trace.nodes_of(piece.columns)
            for distance in np.unique(piece.back[own])
        ]

    def logits(self) -> Value:
        groups = networkx.condensation(self._graph)
        for group in networkx.topological_sort(groups):
            nodes = sorted(groups.nodes[group]["members"], key=lambda node: node.first)
            if len(nodes) > 1 or self._graph.has_edge(nodes[0], nodes[0]):
                self._build_scan(nodes)
            else:
                self._build(nodes[0])
        return self._builder.gathered(self._elements[self._output])

    def _build(self, node: Node) -> None:
        try:
            value = node.build(self._builder, [self._value_of(each) for each in node.operands])
        except Refusal as refusal:
            raise refusal.at(node.site) from None
        assert value.size == node.size or node is self._output, node.site
        self._elements[node] = self._builder.elements(value).ravel()

    def _value_of(self, operand: Operand) -> Value:
        return value_of(self._builder, operand, self._find)

    def _find(self, columns: Array, distance: int) -> Array:
        found = np.empty_like(columns)
        for node, own in self._trace.nodes_of(columns):
            if distance:
                history = self._histories.get(node) or self._delay(node)
                found[own] = history.find(columns[own] - node.first, distance)
            else:
                found[own] = self._elements[node][columns[own] - node.first]
        return found

    def _wanted_later(
        self, node: Node, readers: Collection[Node] | None = None
    ) -> tuple[Array, int]:
        """Which of its elements are read from later positions, and from how far at most."""
        reads = [
            (distance, indices)
            for reader, distance, indices in self._readers[node]
            if distance and (readers is None or reader in readers)
        ]
        if not reads:
            return np.zeros(0, int), 0
        return np.unique(np.concatenate([each for _, each in reads])), max(d for d, _ in reads)

    def _delay(self, node: Node) -> History:
        if node not in self._delayed:
            builder = self._builder
            indices, depth = self._wanted_later(node)
            now = builder.gathered(self._elements[node][indices])
            if self._keeps_state:
                port = Value(ops.Port(0), (), (depth, len(indices)))
                state = builder.join([now, builder.gathered(builder.elements(port))])
                state = builder.gathered(builder.elements(state)[: port.size])
                rows = builder.elements(scanned(builder, port, state, port)).reshape(port.shape)
                self._delayed[node] = History(indices, lambda distance: rows[distance - 1])
            else:
                self._delayed[node] = History(
                    indices,
                    lambda distance: builder.elements(
                        builder.same_shape(ops.Shift(0, distance), now)
                    ),
                )
        return self._delayed[node]

    def _build_scan(self, nodes: list[Node]) -> None:
        builder, members = self._builder, set(nodes)
        within_row = networkx.DiGraph()
        within_row.add_nodes_from(nodes)
        within_row.add_edges_from(
            (source, node)
            for node in nodes
            for source, distance, _ in self._reads[node]
            if source in members and not distance
        )
        is_ordered = networkx.is_directed_acyclic_graph(within_row)
        if not is_ordered or any(node.attends for node in nodes):
            raise irregular().at(nodes[-1].site)

        carried = {node: kept for node in nodes if (kept := self._wanted_later(node, members))[1]}
        sizes = [len(indices) * depth for indices, depth in carried.values()]
        port = Value(ops.Port(0), (), (sum(sizes),))
        parts = np.split(builder.elements(port), np.cumsum(sizes)[:-1])
        before = {
            node: part.reshape(carried[node][1], -1)
            for node, part in zip(carried, parts, strict=True)
        }
        self._histories = {
            node: History(carried[node][0], functools.partial(_row_back, rows))
            for node, rows in before.items()
        }
        for node in networkx.topological_sort(within_row):
            self._build(node)
        self._histories = {}

        state = [
            np.concatenate([self._elements[node][carried[node][0]], rows[:-1]], axis=None)
            for node, rows in before.items()
        ]
        shown = [
            n for n in nodes if any(reader not in members for reader, _, _ in self._readers[n])
        ]
        result = builder.gathered(np.concatenate([self._elements[node] for node in shown]))
        scan = scanned(builder, port, builder.gathered(np.concatenate(state)), result)
        ends = np.cumsum([node.size for node in shown])[:-1]
        self._elements.update(zip(shown, np.split(builder.elements(scan), ends), strict=True))


def _row_back(rows: Array, distance: int) -> Array:
    return np.asarray(rows[distance - 1])
