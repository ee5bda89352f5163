"""The bytes that each token adds to a text."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from dunnock.errors import DunnockError
from dunnock.text.tokenizer import PieceTokenizer, Tokenizer
from dunnock.text.two_sided import TwoSided

_REPLACEMENT = "\ufffd"
_ANCHORS_TRIED = 512


class Joint(NamedTuple):
    """What the tokens so far do to the spelling of the next."""

    gap: bytes = b""  # comes first, as the space after a word that ends in </w>
    drops_space: bool = False  # as SentencePiece does at the start of a text


class _Table(NamedTuple):
    spellings: list[bytes]
    is_fixed: bool
    probe: int | None  # a word, with a space before it if any has one


_tables: weakref.WeakKeyDictionary[Tokenizer, _Table] = weakref.WeakKeyDictionary()


def spellings(tokenizer: Tokenizer) -> list[bytes]:
    """By id, as in the middle of a text. Empty for special tokens, and where nothing is known."""
    return _table(tokenizer).spellings


def is_fixed(tokenizer: Tokenizer) -> bool:
    """Whether a text is sure to be its tokens' spellings, but for a space at its very start."""
    return _table(tokenizer).is_fixed


def added_text(tokenizer: Tokenizer, before: Sequence[int], token: int) -> bytes:
    stream = tokenizer.stream(before)
    return (stream.push([token]) + stream.finish()).encode(errors="replace")


def joint(tokenizer: Tokenizer, before: Sequence[int]) -> Joint:
    table = _table(tokenizer)
    if table.probe is None:
        return Joint()
    usual, here = table.spellings[table.probe], added_text(tokenizer, before, table.probe)
    if here.endswith(usual):
        return Joint(gap=here.removesuffix(usual))
    return Joint(drops_space=b" " + here == usual)


def _table(tokenizer: Tokenizer) -> _Table:
    if tokenizer not in _tables:
        found, fixed = _spelled(tokenizer)
        for token in (*tokenizer.specials.values(), tokenizer.unknown_token):
            if token is not None and token < len(found):
                found[token] = b""
        words = (n for n, each in enumerate(found) if each[:1] == b" " and each[1:].isalnum())
        others = (n for n, each in enumerate(found) if each.isalnum() or each == b" ")
        _tables[tokenizer] = _Table(found, fixed, next(words, next(others, None)))
    return _tables[tokenizer]


def _spelled(tokenizer: Tokenizer) -> tuple[list[bytes], bool]:
    if isinstance(tokenizer, TwoSided):
        answer = tokenizer.size - tokenizer.english.size
        return [tokenizer.piece(n) if n < answer else b"" for n in range(tokenizer.size)], True
    if isinstance(tokenizer, PieceTokenizer):
        return list(map(tokenizer._piece, range(tokenizer.size))), True
    texts = _decoded_in_context(tokenizer)
    # Decoding hides the bytes of half a character, but a twin of a known kind has them.
    if any(_REPLACEMENT in text for text in texts) and isinstance(
        twin := tokenizer.storable, PieceTokenizer
    ):
        return list(spellings(twin)), True
    return [b"" if _REPLACEMENT in text else text.encode(errors="replace") for text in texts], False


def _decoded_in_context(tokenizer: Tokenizer) -> list[str]:
    def decoded(*ids: int) -> str:
        try:
            return tokenizer._decode(list(ids))
        except DunnockError:  # a strict decoder, given half a character
            return _REPLACEMENT

    # The anchor is a token that puts no gap before the next, if there is one.
    words = [n for n in range(min(tokenizer.size, _ANCHORS_TRIED)) if decoded(n).strip().isalnum()]
    anchor = min(words, key=lambda n: len(decoded(n, words[0])) - len(decoded(n)), default=0)
    opening = decoded(anchor)

    def text_of(token: int) -> str:
        text = decoded(anchor, token)
        if text == opening:  # a decoder that strips its text shows a space only between words
            text = decoded(anchor, token, anchor).removesuffix(decoded(anchor, anchor)[len(text) :])
        return text[len(opening) :] if text.startswith(opening) else ""

    return list(map(text_of, range(tokenizer.size)))
