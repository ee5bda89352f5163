"""Small vocabularies for constraints, and a slow recogniser that shares nothing with them."""

import functools

from dunnock.decoding.constraints import compiled
from dunnock.options import resolve
from dunnock.text.tokenizer import PieceTokenizer

JSON_GRAMMAR = r"""
root    ::= mapping | list
item    ::= (mapping | list | text | number | "true" | "false" | "null") gap
mapping ::= "{" gap (pair ("," gap pair)*)? "}"
pair    ::= text gap ":" gap item
list    ::= "[" gap (item ("," gap item)*)? "]"
text    ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number  ::= "-"? ("0" | [1-9] [0-9]{0,9}) ("." [0-9]{1,9})?
gap     ::= ([ \n] gap)?
"""
BYTES = [bytes([byte]) for byte in range(256)]


class Pieces(PieceTokenizer):
    """The given pieces, and then the special tokens."""

    def __init__(self, pieces, specials=("<end>",)):
        self.pieces = [each.encode() if isinstance(each, str) else each for each in pieces]
        names = {name: len(pieces) + index for index, name in enumerate(specials)}
        self.pieces += [name.encode() for name in specials]
        super().__init__("pieces", len(self.pieces), names)
        self.end_token = names.get("<end>")

    def _piece(self, token):
        return self.pieces[token]

    def _encode(self, text, first):
        return [self.pieces.index(bytes([byte])) for byte in text.encode()]


PLAIN = Pieces(BYTES)


def constraint(tokenizer=PLAIN, prompt=(0,), bans=(), stops=None, **option):
    stops = {tokenizer.end_token} - {None} if stops is None else stops
    return compiled(resolve(option, {}), tokenizer, tokenizer.size, stops, bans).after(list(prompt))


def allowed(state):
    bits = int.from_bytes(state.allowed().tobytes(), "little")
    return {token for token, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"}


def accepts(start, tokens):
    state = start.copy()
    for token in tokens.encode() if isinstance(tokens, str) else tokens:
        if token not in allowed(state):
            return False
        state.advance(token)
    return state.is_complete


def walk(start, generator, stop=None, most=400, weight=lambda token: 1):
    """The tokens of a random text, or None if it has not ended in time."""
    state, tokens = start.copy(), []
    while len(tokens) < most:
        if state.is_finished:
            return tokens
        state.forced()
        options = sorted(allowed(state))
        (token,) = generator.choices(options, list(map(weight, options)))
        if token == stop:
            return tokens
        state.advance(token)
        tokens.append(token)
    return None


class Earley:
    """Over plain productions: (name, symbols), where a symbol is a name or a set of characters."""

    def __init__(self, productions):
        sound = set()
        for _ in productions:
            usable = [
                (name, symbols)
                for name, symbols in productions
                if all(each in sound if isinstance(each, str) else each for each in symbols)
            ]
            sound |= {name for name, _ in usable}
        self.productions = [("", ("root",)), *usable]
        self.is_empty = "root" not in sound
        self.items = functools.cache(self._items)

    def is_prefix(self, text):
        return bool(self.items(text))

    def is_whole(self, text):
        return (0, 1, 0) in self.items(text)

    def _awaited(self, item):
        symbols = self.productions[item[0]][1]
        return symbols[item[1]] if item[1] < len(symbols) else None

    def _items(self, text):
        items = {(0, 0, 0)}
        if text:
            items = {
                (rule, dot + 1, origin)
                for rule, dot, origin in self.items(text[:-1])
                if isinstance(awaited := self._awaited((rule, dot)), frozenset)
                and text[-1] in awaited
            }
        size = 0
        while size < (size := len(items)):
            awaited = set(map(self._awaited, items))
            items |= {
                (rule, 0, len(text))
                for rule, (name, _) in enumerate(self.productions)
                if name in awaited
            }
            done = {(self.productions[i[0]][0], i[2]) for i in items if self._awaited(i) is None}
            for name, origin in done:
                earlier = items if origin == len(text) else self.items(text[:origin])
                items |= {
                    (r, dot + 1, o) for r, dot, o in earlier if self._awaited((r, dot)) == name
                }
        return items
