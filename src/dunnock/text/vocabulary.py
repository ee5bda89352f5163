"""Plain tables of characters or words, as nanoGPT's `meta.pkl` and the lecture's script have."""

import json
import re
from typing import Any

from dunnock.errors import DunnockError, listed
from dunnock.text.tokenizer import PieceTokenizer, Recipe, checked_size

SPECIAL = re.compile(r"<.*\w.*>|\[\w+\]|_+[A-Za-z]+_+|PAD|UNK|BOS|EOS|SOS|OOV")
_UNKNOWN = re.compile(r"[\W_]*(unk|unknown|oov)[\W_]*", re.IGNORECASE)
# What is not an entry as a whole is cut finer: at marks around a word, and then at every mark.
_CUTS = (re.compile(r"\w+(?:['\u2019-]\w+)*|.", re.DOTALL), re.compile(r"\w+|.", re.DOTALL))


def from_text(text: str, source: str, model_size: int) -> "Characters":
    """The distinct characters of the training text, in order, with line ends as Python reads.

    A byte-order mark is one of them only if training took it so, which the model's size shows.
    """
    characters = set(re.sub(r"\r\n?", "\n", text))
    if len(characters) != model_size:
        characters.discard("\ufeff")
    tokenizer = Characters(dict(enumerate(sorted(characters))), source)
    tokenizer.ids_are_recorded = False
    return tokenizer


def checked_entries(pairs: Any, source: str) -> dict[int, str]:
    entries: dict[int, str] = {}
    for token, entry in pairs:
        if type(token) is not int or token < 0 or not isinstance(entry, str):
            raise DunnockError(f"{source} must map ids to text. Make it again.")
        if entries.setdefault(token, entry) != entry:
            raise DunnockError(
                f"{source} gives the id {token} to both {entries[token]!r} and {entry!r}. Make it "
                "again."
            )
    checked_size(max(entries, default=0) + 1, source)
    return entries


class Characters(PieceTokenizer):
    _kind = "characters"

    def __init__(
        self, entries: dict[int, str], source: str, specials: dict[str, int] | None = None
    ) -> None:
        if not entries:
            raise DunnockError(f"{source} is empty, so it gives no vocabulary.")
        if specials is None:
            specials = {entry: n for n, entry in entries.items() if SPECIAL.fullmatch(entry)}
        super().__init__(source, max(entries) + 1, specials)
        self._entries = entries
        self._ids = {entry: token for token, entry in entries.items() if entry not in specials}
        self.start_token = self._ids.get("\n", 0)  # as the scripts begin an unprompted text
        self.unknown_token = next((n for s, n in specials.items() if _UNKNOWN.fullmatch(s)), None)

    def recipe(self) -> Recipe:
        return Recipe(self._kind, json.dumps(list(self._entries.items())).encode())

    def _knows(self, character: str) -> bool:
        return character in self._ids or self.unknown_token is not None

    def _encode(self, text: str, first: bool) -> list[int]:
        return [self._id(character) for character in text]

    def _id(self, entry: str) -> int:
        token = self._ids.get(entry, self.unknown_token)
        assert token is not None, "unknown entries were refused"
        return token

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
        self._lower_case = all(entry == entry.lower() for entry in self._ids)
        case = "put in lower case, as all its words are, and " if self._lower_case else ""
        self.assumptions.append(
            f"{source} is a table of words, and does not record how text was split. A prompt is "
            f"{case}split at spaces, and then at punctuation where a piece is not in the table."
        )

    def _knows(self, character: str) -> bool:
        return True

    def _encode(self, text: str, first: bool) -> list[int]:
        words = re.findall(r"\S+|\s", text.lower() if self._lower_case else text)
        for cut in _CUTS:
            words = [part for w in words for part in ([w] if w in self._ids else cut.findall(w))]
        words = [w for w in words if w in self._ids or not (self.dummy_prefix and w.isspace())]
        unknown = [word for word in dict.fromkeys(words) if word not in self._ids]
        if unknown and self.unknown_token is None:
            raise DunnockError(
                f"The vocabulary ({self.source}) has no {listed(map(repr, unknown))}. Use only "
                "its words, in their own case."
            )
        return [self._id(word) for word in words]

    def _piece(self, token: int) -> bytes:
        piece = super()._piece(token)
        return b" " + piece if self.dummy_prefix and not piece.isspace() else piece
