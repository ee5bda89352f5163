"""Which regular parts of a grammar may be left to llguidance's lexer.

GBNF has no lexer: every way of splitting a text counts. llguidance's runs all the lexemes that may
come next side by side, and ends them only at a byte that none can take. So it loses a parse just
when one lexeme may end before a byte that it, or another beside it, could take too. Lexemes start
as large as can be, and each that could take such a byte is split, until none is left. Single
characters always pass, but cost a step of the parser for each byte of each token.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable

from dunnock.decoding.constraints.grammar import (
    ROOT,
    Characters,
    Choice,
    Lexeme,
    Node,
    Ranges,
    Reference,
    Repeat,
    Rules,
    Series,
    repeat,
)

_LARGEST_LEXEME = 1_000_000
_EFFORT = 1_000_000  # states made and visited, before settling for single characters
_A_TOKEN = 1 << 256  # beside the bits of the bytes


class _TooHardError(Exception):
    pass


def with_lexemes(rules: Rules) -> Rules:
    """Characters that are in no lexeme are each their own."""
    if rules[ROOT].is_regular and rules[ROOT].size <= _LARGEST_LEXEME:
        return {ROOT: Lexeme(rules[ROOT])} if rules[ROOT].parts else rules  # nothing follows it
    effort = _EFFORT - 4 * sum(body.size for body in rules.values())
    if effort < 0:
        return rules
    lexed = {name: _cut(body) for name, body in rules.items()}
    try:
        while True:
            automaton = _Automaton(lexed, effort)
            if not (greedy := automaton.greedy_lexemes()):
                return lexed
            lexed = {name: _split(body, greedy) for name, body in lexed.items()}
            effort = automaton.effort
    except _TooHardError:
        return rules


def _cut(node: Node) -> Node:
    if node.is_regular and not node.may_be_empty:
        return Lexeme(node)
    if node.is_regular and isinstance(node, Repeat) and not node.parts[0].may_be_empty:
        return repeat(Lexeme(repeat(node.parts[0], 1, node.most)), 0, 1)
    return node.mapped(_cut)


def _split(node: Node, lexemes: set[Lexeme]) -> Node:
    if isinstance(node, Lexeme) and node in lexemes:
        return node.body.mapped(_cut)
    return node.mapped(lambda part: _split(part, lexemes))


@functools.lru_cache(4096)
def _first_bytes(ranges: Ranges) -> int:
    """As bits. The lexer commits at a character's first byte, so only that tells two apart."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits


class _Automaton:
    """Accepts more than the grammar: it forgets counts, and a rule returns to every caller."""

    def __init__(self, rules: Rules, effort: int) -> None:
        self.effort = effort
        self._links: list[list[int]] = []  # the moves from each state that read nothing
        self._reads: dict[int, tuple[int, int]] = {}  # a state's first bytes, and the state after
        self._owners: dict[int, Lexeme] = {}
        self._lexeme_ends: set[int] = set()
        self._rules = {name: (self._state(), self._state()) for name in rules}
        for name, (entry, end) in self._rules.items():
            self._links[entry].append(self._built(rules[name], end, None))

    def greedy_lexemes(self) -> set[Lexeme]:
        greedy = set()
        start = frozenset(self._reached([self._rules[ROOT][0]], within_lexeme=False)[0])
        waiting, seen = [start], {start}
        while waiting:
            for targets in self._moves(waiting.pop()):
                going_on, ends = self._reached(targets, within_lexeme=True)
                starting, _ = self._reached(ends, within_lexeme=False)
                following = 0
                for state in starting:
                    following |= self._reads[state][0]
                greedy |= {self._owners[n] for n in going_on if self._reads[n][0] & following}
                # After a clash the lexemes are out of step; the next round looks beyond it.
                states = frozenset(
                    starting + [n for n in going_on if not self._reads[n][0] & following]
                )
                if states not in seen:
                    seen.add(states)
                    waiting.append(states)
        return greedy

    def _moves(self, states: frozenset[int]) -> list[list[int]]:
        """Where the states lead, for each set of bytes that they all treat alike."""
        targets = defaultdict(list)
        for state in states:
            bits, target = self._reads[state]
            targets[bits].append(target)
        alike = [2 * _A_TOKEN - 1]
        for bits in targets:
            alike = [part for each in alike for part in (each & bits, each & ~bits) if part]
        self._spend(len(alike) * len(targets) // 8)
        return [[n for bits in targets if bits & each for n in targets[bits]] for each in alike]

    def _reached(self, states: Iterable[int], within_lexeme: bool) -> tuple[list[int], list[int]]:
        """The states that read next, and the ends of lexemes at which the search stopped."""
        seen = set(states)
        waiting, readers, ends = list(seen), [], []
        while waiting:
            state = waiting.pop()
            if state in self._reads:
                readers.append(state)
            elif within_lexeme and state in self._lexeme_ends:
                ends.append(state)
            else:
                fresh = [link for link in self._links[state] if link not in seen]
                seen.update(fresh)
                waiting += fresh
        self._spend(len(seen))
        return readers, ends

    def _built(self, node: Node, after: int, lexeme: Lexeme | None) -> int:
        """The state from which the node leads to `after`."""
        match node:
            case Series():
                for part in reversed(node.parts):
                    after = self._built(part, after, lexeme)
                return after
            case Choice():
                return self._state(*[self._built(part, after, lexeme) for part in node.parts])
            case Repeat():
                again = self._state(after)
                entry = self._built(node.parts[0], again, lexeme)
                if node.most != 1:
                    self._links[again].append(entry)
                return entry if node.least else self._state(entry, after)
            case Reference():
                entry, end = self._rules[node.name]
                self._links[end].append(after)
                return entry
            case Lexeme():
                self._lexeme_ends.add(end := self._state(after))
                return self._built(node.body, end, node)
        state = self._state()
        if isinstance(node, Characters) and lexeme:
            self._reads[state], self._owners[state] = (_first_bytes(node.ranges), after), lexeme
        else:
            self._lexeme_ends.add(end := self._state(after))
            self._reads[state] = _A_TOKEN, end
        return state

    def _state(self, *links: int) -> int:
        self._spend(1)
        self._links.append(list(links))
        return len(self._links) - 1

    def _spend(self, effort: int) -> None:
        self.effort -= effort
        if self.effort < 0:
            raise _TooHardError
