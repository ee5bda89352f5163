"""A pickled tiktoken encoding, as nanochat saves it."""

import base64
import json
from typing import Any

from dunnock.errors import DunnockError
from dunnock.text.panics import unsound
from dunnock.text.tokenizer import PieceTokenizer, Recipe


class RanksTokenizer(PieceTokenizer):
    def __init__(self, state: dict[str, Any], source: str) -> None:
        import tiktoken

        try:
            ranks, specials = state["mergeable_ranks"], dict(state["special_tokens"])
            self._pieces = {token: piece for piece, token in ranks.items()}
            # The library panics, outside Python's exceptions, on what these two rule out.
            if len(self._pieces) != len(ranks) or not all(bytes([n]) in ranks for n in range(256)):
                raise ValueError("it repeats a rank or lacks a byte")
            self._library = tiktoken.Encoding(
                "checkpoint",
                pat_str=state["pat_str"],
                mergeable_ranks=ranks,
                special_tokens=specials,
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise DunnockError(
                f"{source} is not a sound tiktoken encoding ({error}). Copy it again."
            ) from None
        self._ranks, self._pattern = ranks, state["pat_str"]
        self._pieces |= {token: name.encode() for name, token in specials.items()}
        super().__init__(source, max(self._pieces) + 1, specials)

    def recipe(self) -> Recipe:
        ranks = [(token, base64.b64encode(piece).decode()) for piece, token in self._ranks.items()]
        return Recipe("tiktoken", json.dumps({"pattern": self._pattern, "ranks": ranks}).encode())

    def _encode(self, text: str, first: bool) -> list[int]:
        try:
            return self._library.encode_ordinary(text)
        except BaseException as error:  # as when its pattern matches nothing, or backtracks
            raise unsound(error, self.source) from None

    def _entry(self, name: str) -> int | None:
        token: int | None = self._ranks.get(name.encode())
        return token

    def _piece(self, token: int) -> bytes:
        return bytes(self._pieces.get(token, b""))
