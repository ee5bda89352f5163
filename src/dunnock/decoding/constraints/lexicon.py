"""A tokenizer's vocabulary as llguidance sees it, and masks over it."""

import bisect
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from dunnock.decoding.constraints.grammar import UNICODE, Ranges, united
from dunnock.engine import Allowed
from dunnock.text import Tokenizer
from dunnock.text.spelling import is_fixed, spellings

if TYPE_CHECKING:
    import llguidance


MARKS = 63
_LONGEST = 1000  # bytes in a token. llguidance panics at a little more, so those are never allowed.
_SPECIAL = b"\xff"  # in no UTF-8, and how llguidance marks a special token
# Where a lexeme takes all of one of these, its tokens are allowed without a walk through them.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    r"[a-z ]{1,16}",
    r"[a-zA-Z ]{1,16}",
    r'[^"\\\x00-\x1F\x7F]{1,10}',
    r'[^"\\\x00-\x1F\x7F]{1,30}',
    r'[^"\\\x00-\x1F\x7F]+',
]

_lexicons: "weakref.WeakKeyDictionary[Tokenizer, dict[int, Lexicon]]" = weakref.WeakKeyDictionary()


def lexicon(tokenizer: Tokenizer, vocabulary: int) -> "Lexicon":
    known = _lexicons.setdefault(tokenizer, {})
    if vocabulary not in known:
        known[vocabulary] = Lexicon(spellings(tokenizer)[:vocabulary], is_fixed(tokenizer))
    return known[vocabulary]


def members(mask: Allowed) -> list[int]:
    (words,) = mask.nonzero()
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()[0]
    tokens: list[int] = (words[bits >> 5] * 32 + (bits & 31)).tolist()
    return tokens


def count(mask: Allowed) -> int:
    return int(np.bitwise_count(mask.view(np.uint32)).sum())


def holds(mask: Allowed, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


class Lexicon:
    """After the model's own ids come some that only llguidance has.

    One for each byte lets any text be fed, and shows in every mask which bytes may come next. Then
    there are marks, which stand for a grammar's token items, and last the end of the text.
    """

    def __init__(self, table: list[bytes], is_fixed: bool) -> None:
        self.spellings = table
        self.is_fixed = is_fixed  # or else a decoder may put spaces between the spellings
        self.words = -(-len(table) // 32)
        self.first_byte = 32 * self.words
        self.first_mark = self.first_byte + 256
        self.spelled = self.mask(token for token, spelling in enumerate(table) if spelling)

    def mask(self, tokens: Iterable[int]) -> Allowed:
        bits = np.zeros(32 * self.words, np.bool_)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def byte_ids(self, text: bytes) -> list[int]:
        first = self.first_byte
        return [first + byte for byte in text]

    @functools.cached_property
    def ids(self) -> dict[bytes, list[int]]:
        """Byte fallback gives some spellings two tokens."""
        found: dict[bytes, list[int]] = {}
        for token, spelling in enumerate(self.spellings):
            if spelling:
                found.setdefault(spelling, []).append(token)
        return found

    @functools.cached_property
    def _in_order(self) -> list[bytes]:
        return sorted(self.ids)

    def beginning_with(self, text: bytes) -> Iterator[int]:
        in_order = self._in_order
        for index in range(bisect.bisect_left(in_order, text), len(in_order)):
            if not in_order[index].startswith(text):
                return
            yield from self.ids[in_order[index]]

    @functools.cached_property
    def alphabet(self) -> Ranges:
        """The characters in its tokens; all, if some tokens are parts of characters."""
        try:
            characters = set(b"\n".join(filter(None, self.spellings)).decode())
        except UnicodeDecodeError:
            return UNICODE
        if not any(b"\n" in spelling for spelling in self.spellings):
            characters.discard("\n")
        if not self.is_fixed:
            characters.add(" ")
        return united((ord(each), ord(each)) for each in characters)

    @functools.cached_property
    def for_llguidance(self) -> "llguidance.LLTokenizer":
        import llguidance

        tokens = self.spellings + [b""] * (self.first_byte - len(self.spellings))
        tokens += [bytes([byte]) for byte in range(256)]
        tokens = [b"" if _SPECIAL in each or len(each) > _LONGEST else each for each in tokens]
        tokens += [_SPECIAL + b"<%d>" % mark for mark in range(MARKS + 1)]
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Table(tokens)), slices=_SLICES)


class _Table:
    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes only to force tokens, which it is told not to do."""
        return []
