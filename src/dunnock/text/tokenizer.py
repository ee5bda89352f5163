"""What every tokenizer offers."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dunnock.errors import DunnockError, listed, shown
from dunnock.notices import notice
from dunnock.text.streams import ByteStream, TextStream, WindowStream

MOST_TOKENS = 1 << 21  # a constraint spells every id, however few of them are in use
SPACE_MARK = "\u2581"  # SentencePiece's
_LONGEST_PROMPT = 1 << 24  # characters


def checked_size(size: int, source: str) -> int:
    if size > MOST_TOKENS:
        raise DunnockError(
            f"{source} has ids up to {shown(size - 1)}, and the limit is {MOST_TOKENS:,} tokens. "
            "Copy it again, or number its tokens from 0."
        )
    return size


def checked_ids(ids: object, size: int) -> list[int]:
    """A sequence or array of token ids, as a list."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes | set | dict) or not isinstance(values, Iterable):
        raise DunnockError(f"Expected a list of token ids, not {shown(ids)}.")
    result = []
    for value in values:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise DunnockError(f"Token ids are whole numbers in a flat list, not {shown(value)}.")
        if not 0 <= (token := operator.index(value)) < size:
            raise DunnockError(f"Token id {token} is out of range: ids run from 0 to {size - 1}.")
        result.append(token)
    return result


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise DunnockError(f"Expected text, not {shown(text)}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DunnockError(
            f"The text is not valid Unicode at character {error.start + 1}. Give it as UTF-8."
        ) from None


def check_prompt(*texts: object) -> None:
    """Tokenising takes over a hundred bytes of memory for each character."""
    if (length := sum(len(each) for each in texts if isinstance(each, str))) > _LONGEST_PROMPT:
        raise DunnockError(
            f"The prompt has {length:,} characters, and the limit is {_LONGEST_PROMPT:,}. Give "
            "only its end, or give token ids."
        )
    for text in texts:
        check_text(text)


class Recipe(NamedTuple):
    """What makes a tokenizer again, given its special tokens."""

    kind: str  # a key of `recipes.BUILDERS`
    content: bytes


class Tokenizer(ABC):
    """`encode`, `decode` and `token_id` are public; the rest is for Dunnock itself."""

    def __init__(self, source: str, size: int, specials: dict[str, int]) -> None:
        self.source = source
        self.size = checked_size(size, source)
        self.specials = specials  # by name; never recognised in plain text
        self.added_before: list[int] = []  # what the tokenizer's makers put around a prompt
        self.added_after: list[int] = []
        self.start_token: int | None = None
        self.end_token: int | None = None
        self.unknown_token: int | None = None
        self.chat_template: str | None = None
        self.token_names: dict[str, str] = {}  # what a chat template calls its special tokens
        self.strips_before: set[int] = set()  # special tokens that swallow the spaces on that side
        self.strips_after: set[int] = set()
        self.assumptions: list[str] = []  # what its files leave unsaid
        self.ids_are_recorded = True  # or else taken from an order

    def encode(self, text: str) -> list[int]:
        """Plain text to ids, with nothing added. Names of special tokens are only text."""
        return self.encode_part(text, first=True)

    def between(self, before: int | None, text: str, after: int | None) -> str:
        """What is left of a text between two special tokens, which may swallow white space."""
        text = text.lstrip() if before in self.strips_after else text
        return text.rstrip() if after in self.strips_before else text

    def encode_part(self, text: str, *, first: bool) -> list[int]:
        """`first` is false for text that follows other text and a special token."""
        check_text(text)
        if unknown := [
            character for character in dict.fromkeys(text) if not self._knows(character)
        ]:
            raise DunnockError(
                f"The tokenizer ({self.source}) has no token for {listed(map(repr, unknown))}. "
                "Remove or replace those characters."
            )
        ids = self._encode(text, first) if text else []
        # Some vocabularies hold their special tokens as ordinary entries, which text can reach.
        for name, token in self._markers.items():
            if name in text and token in ids:
                raise DunnockError(
                    f"The text holds {name!r}, which this tokenizer ({self.source}) can only read "
                    "as its special token. Remove it, or put it in the template if it is meant."
                )
        if self.unknown_token in ids:
            self._note_unknown(text)
        return ids

    def _note_unknown(self, text: str) -> None:
        """The model was trained with its token for the unknown, so this is no error."""
        characters = [c for c in dict.fromkeys(text) if self.unknown_token in self._encode(c, True)]
        words = (
            w for w in dict.fromkeys(text.split()) if self.unknown_token in self._encode(w, True)
        )
        # In a vocabulary of words, nearly every character is unknown when alone.
        unknown = min(characters, list(words), key=lambda found: len(found) or len(text))
        notice(
            f"The tokenizer does not know {listed(map(repr, unknown))}; the model sees 'unknown'."
        )

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        """The special tokens but that for unknown text, which any text may rightly give."""
        return {name: n for name, n in self.specials.items() if name and n != self.unknown_token}

    def decode(self, ids: Sequence[int]) -> str:
        """Ids to text. Special tokens appear by name."""
        return self._decode(checked_ids(ids, self.size))

    def token_id(self, name: str) -> int:
        """The id of a special token, a vocabulary entry, or text that is exactly one token."""
        check_text(name)
        if (token := self.specials.get(name, self._entry(name))) is not None:
            return token
        if len(ids := self.encode(name)) == 1:
            return ids[0]
        known = f" Its special tokens are {listed(self.specials)}." if self.specials else ""
        raise DunnockError(f"{shown(name)} is not one token of this tokenizer.{known}")

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a text. Decoded alone, a word would lack its space."""
        if token >= self.size:
            return b""
        stream = self.stream([token])
        return (stream.push([token]) + stream.finish()).encode(errors="replace")

    def stream(self, prompt: Sequence[int] = ()) -> TextStream:
        return WindowStream(self._decode, [token for token in prompt if token < self.size])

    @property
    def storable(self) -> "Tokenizer | None":
        """One that behaves as this does and is made of data alone, if there is any."""
        return self

    def recipe(self) -> Recipe:
        raise NotImplementedError("a tokenizer that stands on another has no recipe of its own")

    def _knows(self, character: str) -> bool:
        """False if encoding would drop the character."""
        return True

    def _entry(self, name: str) -> int | None:
        return None

    @abstractmethod
    def _encode(self, text: str, first: bool) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


class PieceTokenizer(Tokenizer):
    """One whose tokens stand for fixed bytes."""

    dummy_prefix = False  # whether encoding puts a space before the text

    @abstractmethod
    def _piece(self, token: int) -> bytes: ...

    @functools.cached_property
    def piece(self) -> Callable[[int], bytes]:
        """A token's bytes. A table of them all would take longer to build than a model to load."""
        return functools.cache(lambda token: self._piece(token) if token < self.size else b"")

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.specials.values())

    def bytes_of(self, token: int) -> bytes:
        return self.piece(token)

    def stream(self, prompt: Sequence[int] = ()) -> TextStream:
        return ByteStream(self.piece, prompt, self._special_ids, self.dummy_prefix)

    def _decode(self, ids: list[int]) -> str:
        stream = PieceTokenizer.stream(self)
        return stream.push(ids) + stream.finish()


class ByteTokenizer(PieceTokenizer):
    """Each byte of the UTF-8 text is its own id."""

    def __init__(self) -> None:
        super().__init__("bytes", 256, {})

    def recipe(self) -> Recipe:
        return Recipe("bytes", b"")

    def _encode(self, text: str, first: bool) -> list[int]:
        return list(text.encode())

    def _piece(self, token: int) -> bytes:
        return bytes([token])
