"""The plain part of JavaScript's regular expressions, which the regex model was trained on.

It has no lookaround, back-reference, named group or escape by letter or code, and no unbounded
repeat of a body that invites backtracking.
"""

import dataclasses
import itertools
import re
import string
from dataclasses import dataclass

# Overlaps are judged on printable ASCII.
_PRINTABLE = frozenset(map(chr, range(0x20, 0x7F)))
_NAMED = {
    r"\d": frozenset(string.digits),
    r"\w": frozenset(string.ascii_letters + string.digits + "_"),
    r"\s": frozenset(" "),
}
_NAMED |= {name.upper(): _PRINTABLE - members for name, members in _NAMED.items()}

_ESCAPE = r"\\[-dDwWsS\\^$.|?*+()\[\]{}/]"
_TOKEN = re.compile(
    rf"""
      (?P<open> \( (?: \?: | (?!\?) ) )
    | (?P<close> \) )
    | (?P<bar> \| )
    | (?P<anchor> [$^] | \\[bB] )
    | (?P<repeat> [*+?] | \{{ [0-9]+ (?: , [0-9]* )? \}} ) \??
    | \[ (?P<class> \^?+ (?: {_ESCAPE} | [^\\] ) (?: {_ESCAPE} | [^\\\]] )*+ ) \]
    | (?P<single> {_ESCAPE} | [^\\(\[\]{{}}] )
    """,
    re.VERBOSE,
)
_MEMBER = re.compile(r"(\\[dDwWsS])|(\\?.)(?:-(\\?.))?", re.DOTALL)


class _OutOfScope(Exception):
    pass


@dataclass(frozen=True)
class _Part:
    can_be_empty: bool
    characters: frozenset[str] | None = None  # if it is one set, or a repeat of one
    is_quantified: bool = False
    backtracks: bool = False  # were it repeated without bound


def is_in_scope(pattern: str, flags: str) -> bool:
    """Of a pattern that compiles."""
    try:
        _read(pattern)
    except _OutOfScope:
        return False
    return flags in ("", "i")


def _read(pattern: str) -> None:
    groups: list[list[list[_Part]]] = [[[]]]  # the branches of each open group
    position = 0
    while position < len(pattern):
        token = _TOKEN.match(pattern, position)
        if token is None:
            raise _OutOfScope
        position, branch = token.end(), groups[-1][-1]
        match token.lastgroup:
            case "open":
                groups.append([[]])
            case "close" if len(groups) > 1:
                closed = _group(groups.pop())
                groups[-1][-1].append(closed)
            case "bar":
                groups[-1].append([])
            case "anchor":
                branch.append(_Part(can_be_empty=True))
            case "repeat" if branch:
                branch.append(_repeated(branch.pop(), token["repeat"]))
            case "class":
                branch.append(_Part(False, _class(token["class"])))
            case "single":
                characters = _NAMED.get(token[0], frozenset(token[0][-1]))
                branch.append(_Part(False, _PRINTABLE if token[0] == "." else characters))
            case _:
                raise _OutOfScope
    if len(groups) > 1:
        raise _OutOfScope


def _class(body: str) -> frozenset[str]:
    members: set[str] = set()
    for name, low, high in _MEMBER.findall(body.removeprefix("^")):
        if high in _NAMED:
            raise _OutOfScope
        members |= _NAMED.get(name) or {c for c in _PRINTABLE if low[-1] <= c <= (high or low)[-1]}
    return _PRINTABLE - members if body.startswith("^") else frozenset(members)


def _repeated(body: _Part, quantifier: str) -> _Part:
    counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(quantifier, quantifier[1:-1]).split(",")
    least, most = float(counts[0]), float(counts[-1] or "inf")
    if not counts[-1] and (body.can_be_empty or body.backtracks):
        raise _OutOfScope
    return _Part(least == 0 or body.can_be_empty, body.characters, True, backtracks=most > 1)


def _group(branches: list[list[_Part]]) -> _Part:
    parts = [_sequence(branch) for branch in branches]
    if len(parts) == 1:
        return dataclasses.replace(parts[0], is_quantified=False)
    return _Part(
        can_be_empty=any(part.can_be_empty for part in parts),
        backtracks=any(part.backtracks for part in parts),
    )


def _sequence(parts: list[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    return _Part(
        can_be_empty=all(part.can_be_empty for part in parts),
        backtracks=any(itertools.starmap(_compete, itertools.pairwise(parts))),
    )


def _compete(first: _Part, second: _Part) -> bool:
    """Whether both are repeats that might take the same character."""
    if not (first.is_quantified and second.is_quantified):
        return False
    if first.characters is None or second.characters is None:
        return True
    return bool(first.characters & second.characters)
