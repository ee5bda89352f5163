"""A grammar as trees, and rewrites that keep its language and make more of it regular."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # inclusive, in order, apart

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
ROOT = "root"
# Rules beyond these stay rules, which bounds every recursion over a tree, here and in llguidance.
_DEEPEST_INLINED = 60
_LARGEST_INLINED = 100_000
_MOST_OPTIONALS = 2_000  # the lexer's work grows as the square of a run of them


def united(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(each for each in ranges if each[0] <= each[1]):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def common(first: Ranges, second: Ranges) -> Ranges:
    return united((max(a, c), min(b, d)) for a, b in first for c, d in second if c <= b and a <= d)


def complement(ranges: Ranges) -> Ranges:
    edges = [-1, *(edge for each in ranges for edge in each), UNICODE[-1][1] + 1]
    return united((low + 1, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=True))


@dataclass(eq=False)
class Node:
    """Nodes are shared, so they compare by identity and carry their own measures."""

    parts: tuple["Node", ...] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self.size: int = 1 + sum(part.size for part in self.parts)  # were it written out
        self.depth: int = 1 + max((part.depth for part in self.parts), default=0)
        self.may_be_empty: bool = self._may_be_empty()  # known only where it is regular
        self.optionals: int = self.may_be_empty + sum(part.optionals for part in self.parts)
        self.is_regular: bool = (  # and so fit for the lexer
            not isinstance(self, Reference | Tokens | Lexeme)
            and all(part.is_regular for part in self.parts)
            and self.optionals <= _MOST_OPTIONALS
        )

    def _may_be_empty(self) -> bool:
        return False

    def mapped(self, change: Callable[["Node"], "Node"]) -> "Node":
        return self


@dataclass(eq=False)
class Characters(Node):
    ranges: Ranges


@dataclass(eq=False)
class Tokens(Node):
    ids: Ranges
    is_negated: bool


@dataclass(eq=False)
class Reference(Node):
    name: str


@dataclass(eq=False)
class Lexeme(Node):
    """A regular part, never empty, that the lexer matches as a whole."""

    body: Node


class Series(Node):
    def _may_be_empty(self) -> bool:
        return all(part.may_be_empty for part in self.parts)

    def mapped(self, change: Callable[[Node], Node]) -> Node:
        return series(map(change, self.parts))


class Choice(Node):
    def _may_be_empty(self) -> bool:
        return any(part.may_be_empty for part in self.parts)

    def mapped(self, change: Callable[[Node], Node]) -> Node:
        return choice(map(change, self.parts))


@dataclass(eq=False)
class Repeat(Node):
    least: int
    most: int | None

    def _may_be_empty(self) -> bool:
        return not self.least or self.parts[0].may_be_empty

    def mapped(self, change: Callable[[Node], Node]) -> Node:
        return repeat(change(self.parts[0]), self.least, self.most)


# The three functions below never leave either of these inside another node.
EMPTY: Node = Series()
NOTHING: Node = Choice()
Rules = dict[str, Node]


def series(parts: Iterable[Node]) -> Node:
    kept = tuple(part for part in parts if part is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    return Series(parts=kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def choice(parts: Iterable[Node]) -> Node:
    options = tuple(parts)
    kept = tuple(part for part in options if part is not NOTHING and part is not EMPTY)
    node = Choice(parts=kept) if len(kept) > 1 else kept[0] if kept else NOTHING
    return repeat(node, 0, 1) if EMPTY in options else node


def repeat(part: Node, least: int, most: int | None) -> Node:
    if part is EMPTY or most == 0 or (part is NOTHING and not least):
        return EMPTY
    return part if part is NOTHING or least == most == 1 else Repeat(least, most, parts=(part,))


def leaves(node: Node) -> Iterator[Node]:
    """Each shared part is visited once."""
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if not node.parts:
            yield node
        fresh = [part for part in node.parts if part not in seen]
        seen.update(fresh)
        waiting += fresh


def simplified(rules: Rules, alphabet: Ranges) -> Rules:
    """Only what the root can use to finish a text in the alphabet. The root may become NOTHING."""
    within: dict[Ranges, Node] = {}

    def restricted(leaf: Node) -> Node:
        if not isinstance(leaf, Characters):
            return leaf
        if leaf.ranges not in within:
            ranges = common(leaf.ranges, alphabet)
            within[leaf.ranges] = Characters(ranges) if ranges else NOTHING
        return within[leaf.ranges]

    rules = {name: _with_leaves(body, restricted) for name, body in _reachable(rules).items()}
    endless = dict.fromkeys(rules.keys() - _finishing(rules), NOTHING)
    rules = {name: _looped(name, _substituted(body, endless)) for name, body in rules.items()}
    return _reachable(_inlined(rules))


def _with_leaves(node: Node, change: Callable[[Node], Node]) -> Node:
    return node.mapped(lambda part: _with_leaves(part, change)) if node.parts else change(node)


def _substituted(node: Node, bodies: Rules) -> Node:
    if isinstance(node, Reference):
        return bodies.get(node.name, node)
    return node if node.is_regular else node.mapped(lambda part: _substituted(part, bodies))


def _names(node: Node) -> list[str]:
    if isinstance(node, Reference):
        return [node.name]
    return [] if node.is_regular else [name for part in node.parts for name in _names(part)]


def _reachable(rules: Rules) -> Rules:
    found, waiting = {}, [ROOT]
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = rules[name]
            waiting += _names(rules[name])
    return found


def _finishing(rules: Rules) -> set[str]:
    """The rules that match some text. Each node counts down the parts that it still waits for."""
    missing: dict[Node | str, int] = dict.fromkeys(rules, 1)
    users: dict[Node | str, list[Node | str]] = defaultdict(list)
    waiting: list[tuple[Node, Node | str]] = [(body, name) for name, body in rules.items()]
    while waiting:
        node, user = waiting.pop()
        users[node].append(user)
        if node in missing:
            continue
        if isinstance(node, Reference):
            users[node.name].append(node)
            missing[node] = 1
        elif isinstance(node, Repeat) and not node.least:
            missing[node] = 0
        else:
            missing[node] = 1 if isinstance(node, Choice) else len(node.parts)
            waiting += [(part, node) for part in node.parts]
    ready = [each for each, count in missing.items() if not count]
    while ready:
        for user in users[ready.pop()]:
            missing[user] -= 1
            if not missing[user]:
                ready.append(user)
    return {name for name in rules if missing[name] <= 0}


def _looped(name: str, body: Node) -> Node:
    """`a ::= x a | a y | z` is `x* z y*`, which may be regular."""

    def is_itself(node: Node) -> bool:
        return isinstance(node, Reference) and node.name == name

    before, after, middles, options = [], [], [], [body]
    while options:
        match option := options.pop():
            case Choice():
                options += option.parts
            case Repeat(least=0, most=1):
                options += [EMPTY, *option.parts]
            case Series(parts=(*head, last)) if is_itself(last):
                before.append(series(head))
            case Series(parts=(first, *tail)) if is_itself(first):
                after.append(series(tail))
            case Series(parts=(*head, Repeat(least=0, most=1, parts=(last,)))) if is_itself(last):
                before.append(series(head))
                middles.append(series(head))
            case _ if not is_itself(option):
                middles.append(option)
    if not before and not after:
        return body
    return series(
        [repeat(choice(before), 0, None), choice(middles), repeat(choice(after), 0, None)]
    )


def _inlined(rules: Rules) -> Rules:
    """Regular rules take the place of references to them, from the leaves up."""
    needs = {name: set(_names(body)) for name, body in rules.items()}
    users = defaultdict(list)
    for name, needed in needs.items():
        for each in needed:
            users[each].append(name)
    regular: Rules = {}
    ready = [name for name, needed in needs.items() if not needed]
    while ready:
        name = ready.pop()
        body = _substituted(rules[name], regular)
        if body.is_regular and body.depth <= _DEEPEST_INLINED and body.size <= _LARGEST_INLINED:
            regular[name] = body
            for user in users[name]:
                needs[user].remove(name)
                if not needs[user]:
                    ready.append(user)
    return {name: regular.get(name) or _substituted(body, regular) for name, body in rules.items()}
