"""Plain tables of characters or words, as nanoGPT's `meta.pkl` and the lecture's script have."""

import json
import re
from typing import Any

from dunnock.errors import DunnockError, listed
from dunnock.text.tokenizer import PieceTokenizer, Recipe

_SPECIAL = re.compile(r"<.*\w.*>|\[\w+\]")
_WORD = re.compile(r"\w+|.", re.DOTALL)


def from_text(text: str, source: str, model_size: int) -> "Characters":
    """The distinct characters of the training text, in order, with line ends as Python reads.

    A byte-order mark is one of them only if training took it so, which the model's size shows.
    """
    characters = set(re.sub(r"\r\n?", "\n", text))
    if len(characters) != model_size:
        characters.discard("\ufeff")
    return Characters(dict(enumerate(sorted(characters))), source)


def from_table(meta: Any, source: str) -> "Characters | Words | None":
    """None if the file has no table, as when it records only a size."""
    if not isinstance(meta, dict) or not (table := meta.get("itos") or meta.get("stoi")):
        return None
    pairs = list(table.items() if isinstance(table, dict) else enumerate(table))
    if not meta.get("itos"):
        pairs = [(token, entry) for entry, token in pairs]
    entries = checked_entries(pairs, source)
    words = any(len(entry) > 1 and not _SPECIAL.fullmatch(entry) for entry in entries.values())
    return Words(entries, source) if words else Characters(entries, source)


def checked_entries(pairs: Any, source: str) -> dict[int, str]:
    if not all(isinstance(n, int) and n >= 0 and isinstance(entry, str) for n, entry in pairs):
        raise DunnockError(f"{source} must map ids to text in `itos`. Make it again.")
    return dict(pairs)


class Characters(PieceTokenizer):
    _kind = "characters"

    def __init__(
        self, entries: dict[int, str], source: str, specials: dict[str, int] | None = None
    ) -> None:
        if not entries:
            raise DunnockError(f"{source} is empty, so it gives no vocabulary.")
        if specials is None:
            specials = {entry: n for n, entry in entries.items() if _SPECIAL.fullmatch(entry)}
        super().__init__(source, max(entries) + 1, specials)
        self._entries = entries
        self._ids = {entry: token for token, entry in entries.items() if entry not in specials}
        self.start_token = self._ids.get("\n", 0)  # as the scripts begin an unprompted text

    def recipe(self) -> Recipe:
        return Recipe(self._kind, json.dumps(list(self._entries.items())).encode())

    def _knows(self, character: str) -> bool:
        return character in self._ids

    def _encode(self, text: str, first: bool) -> list[int]:
        return [self._ids[character] for character in text]

    def _entry(self, name: str) -> int | None:
        return self._ids.get(name)

    def _piece(self, token: int) -> bytes:
        return self._entries.get(token, "").encode(errors="replace")


class Words(Characters):
    """If the space is not itself an entry, it is implied before every word."""

    _kind = "words"

    def __init__(
        self, entries: dict[int, str], source: str, specials: dict[str, int] | None = None
    ) -> None:
        super().__init__(entries, source, specials)
        self.dummy_prefix = " " not in self._ids

    def _knows(self, character: str) -> bool:
        return True

    def _encode(self, text: str, first: bool) -> list[int]:
        """Whatever lies between spaces, or else its words and marks one by one."""
        words = [
            word
            for chunk in re.findall(r"\S+|\s", text)
            for word in ([chunk] if chunk in self._ids else _WORD.findall(chunk))
            if word in self._ids or not (self.dummy_prefix and word.isspace())
        ]
        if unknown := [word for word in dict.fromkeys(words) if word not in self._ids]:
            raise DunnockError(
                f"The vocabulary ({self.source}) has no {listed(map(repr, unknown))}. Use only "
                "its words, in their own case."
            )
        return [self._ids[word] for word in words]

    def _piece(self, token: int) -> bytes:
        piece = super()._piece(token)
        return b" " + piece if self.dummy_prefix and not piece.isspace() else piece
