"""Rules to llguidance's dialect of Lark, in which capitals name the lexer's parts."""

import itertools
import re
from collections.abc import Callable, Iterable

from dunnock.decoding.constraints.depth import search_depth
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
from dunnock.errors import DunnockError

MOST_DEPTH = 1000

_NAME = re.compile(r"(?:rule|p|P)[0-9]+")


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

    bodies = {"start": f"rule{numbers[ROOT]}"}
    bodies |= {f"rule{numbers[name]}": named(body, False) for name, body in rules.items()}
    bodies |= {name: line for (line, _), name in lines.items()}
    links = {name: _NAME.findall(body) for name, body in bodies.items()}
    if search_depth(links, "start") > MOST_DEPTH:
        raise DunnockError(
            f"The grammar's rules and groups lead one to another beyond the limit of "
            f"{MOST_DEPTH:,} levels. Write a long chain as a count, such as x{{0,500}}."
        )
    return "\n".join(f"{name}: {body}" for name, body in bodies.items())
