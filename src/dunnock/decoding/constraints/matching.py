"""A text held to a language, token by token."""

import copy
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from llguidance import LLMatcher

from dunnock.decoding.constraints.constraint import Constraint
from dunnock.decoding.constraints.drafts import Drafts
from dunnock.decoding.constraints.languages import Language, failure
from dunnock.decoding.constraints.lexicon import MARKS, Lexicon, count, holds, members
from dunnock.engine import Allowed
from dunnock.errors import DunnockError, listed, shown
from dunnock.text import Tokenizer, spelling
from dunnock.text.spelling import Joint

MOST_DIGITS = 20  # in a row, in a JSON number that could end
MOST_READINGS = 16  # each takes a step's whole budget of work, and their number may double

_MOST_FORCED = 128  # bytes in a draft
_CONTEXT = 8  # tokens, as many as a stream looks back
_KEYBOARD = [bytes([byte]) for byte in (*range(0x20, 0x7F), 0x0A)]
_JSON_ESCAPE = re.compile(rb"\\.")
# Dead ends are sought only among a few tokens, and behind them only where there is little choice.
_MOST_TRIED, _MOST_BRANCHES, _MOST_STEPS = 48, 4, 32


class _Next(NamedTuple):
    tokens: Allowed  # without the stop tokens
    bytes: int  # a bit for each that the language can take
    marks: int  # and for each mark


class Matching(Constraint):
    def __init__(
        self,
        language: Language,
        tokenizer: Tokenizer,
        lexicon: Lexicon,
        stop_tokens: Collection[int],
        bans: Collection[int],
    ) -> None:
        self._language, self._tokenizer, self._lexicon = language, tokenizer, lexicon
        self._is_fixed = lexicon.is_fixed
        size = len(lexicon.spellings)
        permitted = ~lexicon.mask(token for token in bans if token < size)
        self._stops = lexicon.mask(token for token in stop_tokens if token < size) & permitted
        self._usable = permitted & ~self._stops
        self.text_tokens = self._usable & lexicon.spelled
        if language.named is not None:
            self.text_tokens &= ~language.named
        self._has_dead_ends = not self._is_fixed or not self._spells_any_text()
        self._drafts = Drafts(tokenizer, lexicon)

        # A token that may be read as text or as a token item leaves a matcher for each reading.
        self._matchers = [language.matcher]
        self._text = b""
        self._ahead = b""  # forced text that is known, as a search may be slow
        self._context: Sequence[int] | None = None  # while it may bear on the next spelling
        self._joint = Joint()
        self._next: _Next | None = None
        self._open: Allowed | None = None

    def _spells_any_text(self) -> bool:
        lexicon, needed = self._lexicon, _KEYBOARD
        if self._language.keeps_to_alphabet and sum(b - a for a, b in lexicon.alphabet) < 1 << 16:
            needed = [chr(n).encode() for a, b in lexicon.alphabet for n in range(a, b + 1)]
        return all(
            any(holds(self.text_tokens, token) for token in lexicon.ids.get(each, ()))
            for each in needed
        )

    def after(self, prompt: Sequence[int]) -> Self:
        if self._is_fixed and self._tokenizer.stream(prompt).finish():
            raise DunnockError(
                "The prompt's ids stop in the middle of a character, so no text after them can "
                f"match the {self._language.name}. Add the rest of that character."
            )
        started = self.copy()
        started._settle(prompt)
        started._open_tokens()  # once, for all the copies
        return started

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matchers = [matcher.deep_copy() for matcher in self._matchers]
        return twin

    @property
    def is_complete(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers)

    @property
    def is_finished(self) -> bool:
        return self.is_complete and not self._open_tokens().any() and not self._named_stops().any()

    def allowed(self) -> Allowed:
        tokens = self._open_tokens()
        if self.is_complete:
            return tokens | self._stops
        if self._language.marks:
            tokens = tokens | self._named_stops()
        if not tokens.any():
            raise self._dead_end()
        return tokens

    def advance(self, token: int) -> None:
        if self._context is not None and not self._is_fixed:
            text = spelling.added_text(self._tokenizer, self._context, token)
        else:
            text = self._lexicon.spellings[token]
            text = text.removeprefix(b" ") if self._joint.drops_space else text
        if self._language.marks:
            self._matchers = self._readings(token, text)
            self._text, self._next, self._open = self._text + text, None, None
        else:
            self.write(text)
        if self._context is not None:
            self._settle([*self._context, token])

    def write(self, text: bytes, context: Sequence[int] | None = None) -> None:
        """Takes text however it was spelled. `context` is the tokens so far, if they changed."""
        (matcher,) = self._matchers
        self._text, self._next, self._open = self._text + text, None, None
        self._ahead = self._ahead[len(text) :]
        if text and not matcher.consume_tokens(self._lexicon.byte_ids(text)):
            raise self._refusal(matcher)
        if context is not None:
            self._settle(context)

    def fitting(self, tokens: Sequence[int], skipped: int) -> list[int]:
        """The tokens whose bytes, but for the first few, may come next."""
        table, byte_ids = self._lexicon.spellings, self._lexicon.byte_ids
        found = []
        for matcher in self._matchers:
            first_bytes = self._masks(matcher).bytes
            for token in tokens:
                rest = table[token][skipped:]
                if not rest or (
                    first_bytes >> rest[0] & 1
                    and b"\xff" not in rest
                    and matcher.validate_tokens(byte_ids(rest)) == len(rest)
                ):
                    found.append(token)
        return found

    def forced(self) -> list[int]:
        if self._language.marks or self._context is not None:
            return []
        self._ahead = self._ahead or self._forced_text()
        return self._drafts.tokens(self._ahead) if self._ahead else []

    def _forced_text(self) -> bytes:
        """llguidance's own search for this has no bound, and changes the matcher."""
        bits, text = self._following().bytes, bytearray()
        if bits.bit_count() != 1:
            return b""
        matcher, first = self._matchers[0].deep_copy(), self._lexicon.first_byte
        while bits.bit_count() == 1 and len(text) < _MOST_FORCED and not matcher.is_accepting():
            text.append(bits.bit_length() - 1)
            matcher.consume_token(first + text[-1])
            bits = int.from_bytes(matcher.compute_bitmask()[first // 8 :][:32], "little")
        return bytes(text)

    def _settle(self, context: Sequence[int]) -> None:
        self._joint = spelling.joint(self._tokenizer, context)
        self._next = self._open = None
        if self._is_fixed:
            self._context = context if self._joint.drops_space else None
        else:
            self._context = context[-_CONTEXT:]

    def _masks(self, matcher: LLMatcher) -> _Next:
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise failure(self._language.name, matcher)
        words = self._lexicon.words
        extra = int.from_bytes(bits[4 * words :], "little")
        tokens = np.frombuffer(bits, np.int32, words) & self.text_tokens
        return _Next(tokens, extra & (1 << 255) - 1, extra >> 256 & (1 << MARKS) - 1)

    def _following(self) -> _Next:
        """Exactly what the language allows."""
        if self._next is not None:
            return self._next
        tokens, next_bytes, marks = self._following_in(self._matchers[0])
        for other in map(self._following_in, self._matchers[1:]):
            tokens, next_bytes = tokens | other.tokens, next_bytes | other.bytes
            marks |= other.marks
        if self._joint.drops_space:
            spaced = list(self._lexicon.beginning_with(b" "))
            tokens &= ~self._lexicon.mask(spaced)
            tokens |= self._lexicon.mask(self.fitting(spaced, 1)) & self.text_tokens
        for index, mark in enumerate(self._language.marks):
            if marks >> index & 1:
                tokens |= mark & self._usable
        if self._language.is_json and self._number_is_long():
            digits = (
                n for digit in b"0123456789" for n in self._lexicon.beginning_with(b"%c" % digit)
            )
            if (others := tokens & ~self._lexicon.mask(digits)).any() or self.is_complete:
                tokens = others
        self._next = _Next(tokens, next_bytes, marks)
        return self._next

    def _following_in(self, matcher: LLMatcher) -> _Next:
        found = self._masks(matcher)
        if not self._joint.gap:
            return found
        if beyond := self._fed(matcher, self._lexicon.byte_ids(self._joint.gap)):
            return found._replace(tokens=self._masks(beyond).tokens)
        return found._replace(tokens=np.zeros_like(found.tokens))

    def _number_is_long(self) -> bool:
        """A weak model can write zeros for ever."""
        return (
            len(self._text) >= MOST_DIGITS
            and self._text[-MOST_DIGITS:].isdigit()
            and _JSON_ESCAPE.sub(b"", self._text).count(b'"') % 2 == 0
        )

    def _open_tokens(self) -> Allowed:
        """Without those that plainly lead to text that the vocabulary cannot spell."""
        if self._open is None:
            tokens = self._following().tokens
            if self._has_dead_ends and 1 - self.is_complete < count(tokens) <= _MOST_TRIED:
                good = [n for n in members(tokens) if self._leads_on(n, iter(range(_MOST_STEPS)))]
                # If none is, the text goes on to the place where the error can name what it lacks.
                tokens = self._lexicon.mask(good) if good or self.is_complete else tokens
            self._open = tokens
        return self._open

    def _leads_on(self, token: int, steps: Iterator[int]) -> bool:
        if next(steps, None) is None:
            return True
        ahead = self.copy()
        ahead.advance(token)
        if ahead.is_complete or ahead._named_stops().any():
            return True
        tokens = ahead._following().tokens
        return count(tokens) > _MOST_BRANCHES or any(
            ahead._leads_on(each, steps) for each in members(tokens)
        )

    def _named_stops(self) -> Allowed:
        """The stop tokens with which a token item would complete the text."""
        found = np.zeros_like(self._stops)
        for index, mark in enumerate(self._language.marks):
            if self._following().marks >> index & 1 and (stops := mark & self._stops).any():
                ends = (self._fed(m, [self._lexicon.first_mark + index]) for m in self._matchers)
                if any(end and end.is_accepting() for end in ends):
                    found |= stops
        return found

    def _readings(self, token: int, text: bytes) -> list[LLMatcher]:
        ways = [
            [self._lexicon.first_mark + index]
            for index, mark in enumerate(self._language.marks)
            if holds(mark, token)
        ]
        if holds(self.text_tokens, token) and b"\xff" not in text:
            ways.append(self._lexicon.byte_ids(text))
        readings = [fed for each in self._matchers for way in ways if (fed := self._fed(each, way))]
        if not readings:
            raise self._refusal(None)
        if len(readings) > MOST_READINGS:
            raise DunnockError(
                f"The grammar has over {MOST_READINGS} ways to share this text between its token "
                "items and its characters. End each run of negated tokens with a named token."
            )
        return readings

    @staticmethod
    def _fed(matcher: LLMatcher, ids: list[int]) -> LLMatcher | None:
        """A copy that has taken the ids, if it can."""
        if matcher.validate_tokens(ids) < len(ids):
            return None
        twin = matcher.deep_copy()
        return twin if not ids or twin.consume_tokens(ids) else None

    def _refusal(self, matcher: LLMatcher | None) -> DunnockError:
        if matcher and self._is_fixed:
            return failure(self._language.name, matcher)
        return DunnockError(
            f"The tokenizer ({self._tokenizer.source}) decodes a token differently in different "
            f"places, so its text cannot be held to the {self._language.name}. Name the "
            "tokenizer's file instead, or drop the constraint."
        )

    def _dead_end(self) -> DunnockError:
        name, bits = self._language.name, self._following().bytes
        needed = [bytes([byte]) for byte in range(256) if bits >> byte & 1]
        if len(needed) == 1 and not self._language.marks:
            needed = [self._forced_text() or needed[0]]
        texts = (shown(each.decode(errors="backslashreplace"), 30) for each in needed)
        what = f"{'one of ' * (len(needed) > 1)}{listed(texts)}" if needed else "a named token"
        where = "at the start"
        if self._text:
            where = f"after {self._text[-40:].decode(errors='replace')!r}"
        advice = f"Change the {name}, or use another model."
        if any(holds(self.text_tokens, n) for each in needed for n in self._spaced(each)):
            advice = f"Its words begin with a space, so let the {name} allow one there."
        elif (self._lexicon.spelled & ~self._usable).any() or not needed:
            advice = f"Ban or stop on fewer tokens, or change the {name}."
        return DunnockError(
            f"The vocabulary ({self._tokenizer.source}) cannot spell what the {name} needs "
            f"{where}: {what}. {advice}"
        )

    def _spaced(self, text: bytes) -> Iterator[int]:
        return self._lexicon.beginning_with(b" " + text[:1])
