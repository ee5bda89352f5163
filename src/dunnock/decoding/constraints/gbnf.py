"""GBNF text to rules, as llama.cpp reads it."""

import re
from collections.abc import Callable

from dunnock.decoding.constraints import grammar
from dunnock.decoding.constraints.grammar import Characters, Node, Reference, Rules, Tokens
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.notices import notice

MOST_CHARACTERS = 200_000
MOST_RULES = 5_000
MOST_NESTING = 32
MOST_REPEATS = 100_000

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_LINE_END = re.compile(r"[\r\n]")
_NAME = re.compile(r"[A-Za-z0-9-]+")
_DIGITS = re.compile(r"[0-9]+")
_CODE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]>")
_TOKEN_NAME = re.compile(r"<(?!\[)[^>]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {each: each for each in '\\"[]-'}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parsed(text: str, token_id: Callable[[str], int], vocabulary: int) -> Rules:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")  # within a quoted text too
    if len(text) > MOST_CHARACTERS:
        raise DunnockError(
            f"The grammar has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. "
            "Shorten it."
        )
    return _Parser(text, token_id, vocabulary).rules()


class _Parser:
    def __init__(self, text: str, token_id: Callable[[str], int], vocabulary: int) -> None:
        self._text = text
        self._token_id = token_id
        self._vocabulary = vocabulary
        self._at = 0
        self._nesting = 0
        self._first_uses: dict[str, int] = {}
        self._singles: dict[int, Node] = {}

    def rules(self) -> Rules:
        rules: Rules = {}
        repeated: dict[str, None] = {}
        self._read(_SPACE_AND_LINES)
        while self._next():
            if not (name := self._read(_NAME)):
                raise self._expected("the name of a rule")
            if name in rules:
                repeated[name] = None
            elif len(rules) == MOST_RULES:
                raise self._error(f"the limit is {MOST_RULES:,} rules. Use fewer.")
            self._space()
            if not self._take("::="):
                raise self._expected("::=")
            self._read(_SPACE_AND_LINES)
            rules[name] = self._choice()
            if self._next() and not self._read(_LINE_END):
                raise self._expected("an item or the end of the line")
            self._read(_SPACE_AND_LINES)
        for name, at in self._first_uses.items():
            if name not in rules:
                advice = suggestion(name[:100], rules) or " Define it, or quote it if it is text."
                raise self._error(f"the rule {shown(name)} is not defined.{advice}", at)
        if grammar.ROOT not in rules:
            raise DunnockError("The grammar has no rule named root. Add one: root ::= ...")
        for name in repeated:
            notice(f"The grammar defines {name} more than once; the last definition counts.")
        return rules

    def _choice(self) -> Node:
        options = [self._series()]
        while self._take("|"):
            self._read(_SPACE_AND_LINES)
            options.append(self._series())
        return grammar.choice(options)

    def _series(self) -> Node:
        items: list[Node] = []
        item: Node | None = None
        while True:
            start, character = self._at, self._next()
            if character in _REPEATS or character == "{":
                if item is None:
                    raise self._error(f"{character} has nothing to repeat. Put an item before it.")
                item = items[-1] = grammar.repeat(item, *self._counts())
                if item.depth > 3 * MOST_NESTING + 3:
                    raise self._too_deep()
            else:
                item = self._item()
                if self._at == start:
                    return grammar.series(items)
                items.append(item or grammar.EMPTY)
            self._space()

    def _item(self) -> Node | None:
        """None where there is no item, and for "" and [], which llama.cpp reads as none."""
        start = self._at
        if self._take('"'):
            return self._literal(start)
        if self._take("["):
            return self._class(start)
        if self._take("."):
            return Characters(grammar.UNICODE)
        if self._take("("):
            return self._group(start)
        if self._next() in ("<", "!"):
            return self._tokens()
        if name := self._read(_NAME):
            self._first_uses.setdefault(name, start)
            return Reference(name)
        return None

    def _group(self, start: int) -> Node:
        self._nesting += 1
        if self._nesting > MOST_NESTING:
            raise self._too_deep()
        self._space()
        node = self._choice()
        if not self._take(")"):
            raise self._expected(f"a ) for the ( on line {self._place(start)[0]}")
        self._nesting -= 1
        return node

    def _literal(self, start: int) -> Node | None:
        characters = []
        while not self._take('"'):
            if (code := self._character(start)) not in self._singles:
                self._singles[code] = Characters(((code, code),))
            characters.append(self._singles[code])
        return grammar.series(characters) if characters else None

    def _class(self, start: int) -> Node | None:
        is_negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = high = self._character(start)
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._character(start)
            ranges.append((low, high))
        if not ranges:
            return None
        named = grammar.united(ranges)
        return Characters(grammar.complement(named) if is_negated else named)

    def _character(self, start: int) -> int:
        if not (character := self._next()):
            raise self._error(f"this {self._text[start]} is never closed. Close it.", start)
        if character != "\\":
            self._at += 1
            return ord(character)
        if code := self._read(_CODE):
            return int(code[2:], 16)
        if (letter := self._text[self._at + 1 : self._at + 2]) not in _ESCAPES:
            raise self._error(
                f"\\{letter} does not begin a sound escape. Use \\xXX, \\uXXXX, \\UXXXXXXXX, or a "
                'backslash before one of t r n \\ " [ ] -.'
            )
        self._at += 2
        return ord(_ESCAPES[letter])

    def _tokens(self) -> Node:
        start, is_negated = self._at, self._take("!")
        if ids := self._read(_TOKEN_IDS):
            spans = [span.split("-") for span in ids[2:-2].split(",")]
            ranges = [(int(span[0]), int(span[-1])) for span in spans]
        elif name := self._read(_TOKEN_NAME):
            try:
                ranges = [(self._token_id(name),) * 2]
            except DunnockError as error:
                raise self._error(str(error), start) from None
        else:
            raise self._expected("a token, as <name> or <[id]>")
        if not all(low <= high < self._vocabulary for low, high in ranges):
            raise self._error(
                f"token ids run upwards from 0 to {self._vocabulary - 1}. Name one of those.", start
            )
        return Tokens(grammar.united(ranges), is_negated)

    def _counts(self) -> tuple[int, int | None]:
        start, mark = self._at, self._next()
        self._at += 1
        if mark in _REPEATS:
            return _REPEATS[mark]
        if (least := self._count()) is None:
            raise self._expected("a number, as in {0,3}")
        most = self._count() if self._take(",") else least
        if not self._take("}"):
            raise self._expected("}")
        if most is not None and most < least:
            raise self._error(f"{{{least},{most}}} runs backwards. Swap its numbers.", start)
        return least, most

    def _count(self) -> int | None:
        self._space()
        digits = self._read(_DIGITS)
        if len(digits) > 20 or int(digits or 0) > MOST_REPEATS:
            raise self._error(f"the limit on a count is {MOST_REPEATS:,}. Use * or +.")
        self._space()
        return int(digits) if digits else None

    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, text: str) -> bool:
        if found := self._text.startswith(text, self._at):
            self._at += len(text)
        return found

    def _read(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self._text, self._at)):
            return ""
        self._at = found.end()
        return found[0]

    def _space(self) -> None:
        self._read(_SPACE_AND_LINES if self._nesting else _SPACE)

    def _place(self, at: int) -> tuple[int, int]:
        lines = _LINE_END.split(self._text[:at])
        return len(lines), len(lines[-1]) + 1

    def _error(self, problem: str, at: int | None = None) -> DunnockError:
        line, column = self._place(self._at if at is None else at)
        return DunnockError(f"In the grammar, line {line}, column {column}: {problem}")

    def _too_deep(self) -> DunnockError:
        return self._error(f"the limit on nesting is {MOST_NESTING}. Move a part to its own rule.")

    def _expected(self, wanted: str) -> DunnockError:
        found = _LINE_END.split(self._text[self._at : self._at + 20])[0]
        advice = {
            "_": " A name has only letters, digits and hyphens.",
            "|": " To continue a rule, end the line before with the |.",
            "'": " Text goes in double quotes.",
            ":": " Check that the rule before is complete, and ends its line.",
        }.get(self._next(), "")
        what = shown(found) if found else "the end of the line" if self._next() else "the end"
        return self._error(f"expected {wanted}, but found {what}.{advice}")
