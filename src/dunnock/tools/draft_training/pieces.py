"""The user's text, in pieces that are tokenised only when their turn comes."""

import hashlib
import random

from dunnock.errors import DunnockError
from dunnock.loading.identity import Identity

_SAMPLE = 1 << 14  # characters
_UNSEEN_SHARE = 16  # the last such part is kept for measuring


class Pieces:
    def __init__(self, text: str, identity: Identity, tokens: int) -> None:
        """Each has at most that many tokens."""
        self.digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        self._text, self._identity, self._tokens = text, identity, tokens
        self._encoded("".join(sorted(set(text))))  # a character that it lacks shows at once
        if (sampled := len(self._encoded(text[:_SAMPLE]))) < _UNSEEN_SHARE:
            raise DunnockError("--text is too short to learn from. Name a longer file, or drop it.")
        self._length = max(tokens * len(text[:_SAMPLE]) // sampled, 1)
        self._unseen = len(text) - len(text) // _UNSEEN_SHARE
        # In no order, so that a short run sees all parts of a long text.
        self._starts = list(range(0, self._unseen, self._length))
        random.Random(0).shuffle(self._starts)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> list[int]:
        return self._between(self._starts[number], self._unseen)

    def anywhere(self, generator: random.Random, *, unseen: bool) -> list[int]:
        start, end = (self._unseen, len(self._text)) if unseen else (0, self._unseen)
        return self._between(generator.randrange(start, end), end)

    def _between(self, start: int, end: int) -> list[int]:
        ids = self._encoded(self._text[start : min(start + self._length, end)])
        return ids[: self._tokens] or [0]  # a tokenizer may drop spaces

    def _encoded(self, text: str) -> list[int]:
        tokenizer, rows = self._identity.tokenizer, self._identity.rows
        ids = tokenizer.encode(text)
        if (largest := max(ids, default=0)) >= rows:
            raise DunnockError(
                f"--text has {tokenizer.decode([largest])!r}, token {largest}, but the model has "
                f"only {rows} tokens. Use the tokenizer that it was trained with."
            )
        return ids
