"""Rules to llguidance's dialect of Lark, in which capitals name the lexer's parts."""

import itertools
from collections.abc import Callable, Iterable

from dunnock.decoding.constraints.grammar import (
    EMPTY,
    ROOT,
    Characters,
    Choice,
    Lexeme,
    Node,
    Ranges,
    Reference,
    Repeat,
    Rules,
    Tokens,
)


def character_class(ranges: Ranges) -> str:
    spans = (rf"\x{{{a:x}}}" if a == b else rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in ranges)
    return f"[{''.join(spans)}]"


def written(rules: Rules, marks: Callable[[Tokens], Iterable[int]]) -> str:
    """`marks` gives the ids that stand for a token item."""
    numbers = {name: number for number, name in enumerate(rules)}
    names: dict[tuple[Node, bool], str] = {}
    # Every node gets a line, so that nothing nests; equal nodes share theirs.
    lines: dict[tuple[str, bool], str] = {}

    def named(node: Node, in_lexer: bool) -> str:
        if isinstance(node, Reference):
            return f"rule{numbers[node.name]}"
        if isinstance(node, Lexeme):
            return named(node.body, True)
        in_lexer = in_lexer or isinstance(node, Characters)
        if (node, in_lexer) not in names:
            line = expression(node, in_lexer), in_lexer
            names[node, in_lexer] = lines.setdefault(line, f"{'pP'[in_lexer]}{len(lines)}")
        return names[node, in_lexer]

    def expression(node: Node, in_lexer: bool) -> str:
        if node is EMPTY:
            return '""'
        if isinstance(node, Tokens):
            return " | ".join(f"<[{mark}]>" for mark in marks(node))
        if isinstance(node, Characters):
            return f"/{character_class(node.ranges)}/"
        parts = list(map(named, node.parts, itertools.repeat(in_lexer)))
        if isinstance(node, Repeat):
            return f"{parts[0]}{{{node.least},{node.most or ''}}}"
        return (" | " if isinstance(node, Choice) else " ").join(parts)

    heads = [f"rule{numbers[name]}: {named(body, False)}" for name, body in rules.items()]
    others = [f"{name}: {line}" for (line, _), name in lines.items()]
    return "\n".join([f"start: rule{numbers[ROOT]}", *heads, *others])
