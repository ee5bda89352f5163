"""Guessing the tokens in which a model will write text that it has no choice about."""

import functools

from dunnock.decoding.constraints.lexicon import Lexicon
from dunnock.errors import DunnockError
from dunnock.text import Tokenizer

_LONGEST_TOKEN = 32


class Drafts:
    def __init__(self, tokenizer: Tokenizer, lexicon: Lexicon) -> None:
        self._tokenizer, self._lexicon = tokenizer, lexicon
        self._known = functools.lru_cache(1024)(self._drafted)

    def tokens(self, text: bytes) -> list[int]:
        return list(self._known(text))

    def _drafted(self, text: bytes) -> list[int]:
        tokens = self._longest_first(text)
        table = self._lexicon.spellings
        text = b"".join(table[token] for token in tokens)
        if len(tokens) > 1:
            try:
                usual = self._tokenizer._encode(text.decode(), False)
            except (DunnockError, UnicodeDecodeError):
                return tokens
            # The tokenizer's own split is better, unless it adds a space or changes the text.
            if max(usual, default=0) < len(table) and b"".join(table[n] for n in usual) == text:
                return usual
        return tokens

    def _longest_first(self, text: bytes) -> list[int]:
        """As far as the vocabulary goes. Of two like tokens, the earlier is a byte of fallback."""
        ids, tokens = self._lexicon.ids, []
        while length := next(
            (n for n in range(min(len(text), _LONGEST_TOKEN), 0, -1) if text[:n] in ids), 0
        ):
            tokens.append(ids[text[:length]][-1])
            text = text[length:]
        return tokens
