"""The regex model's tokenizer: a BPE for the English, and raw bytes for the answer."""

from collections.abc import Sequence

from dunnock.errors import DunnockError
from dunnock.text.streams import ByteStream, TextStream
from dunnock.text.tokenizer import PieceTokenizer, Tokenizer

PAD, SEP, EOS = "<pad>", "<sep>", "<eos>"
_NAMES = (PAD, SEP, EOS)
_FIRST_BYTE = len(_NAMES)
_FIRST_WORD = _FIRST_BYTE + 256


class TwoSided(PieceTokenizer):
    def __init__(self, english: Tokenizer) -> None:
        if not isinstance(english, PieceTokenizer):
            raise DunnockError(
                f"{english.source} is not a byte-level BPE. Name the model's bpe.json."
            )
        specials = {name: token for token, name in enumerate(_NAMES)}
        super().__init__(english.source, _FIRST_WORD + english.size, specials)
        self.english = english

    def _encode(self, text: str, first: bool) -> list[int]:
        return [_FIRST_WORD + token for token in self.english.encode(text)]

    def _entry(self, name: str) -> int | None:
        """A single byte names the answer's token, as only those are ever worth banning."""
        return _FIRST_BYTE + name.encode()[0] if len(name.encode()) == 1 else None

    def _piece(self, token: int) -> bytes:
        if token >= _FIRST_WORD:
            return self.english.piece(token - _FIRST_WORD)
        return bytes([token - _FIRST_BYTE]) if token >= _FIRST_BYTE else _NAMES[token].encode()

    def stream(self, prompt: Sequence[int] = ()) -> TextStream:
        """An answer is only its bytes. A stray English token adds nothing to it."""
        return ByteStream(lambda n: self.piece(n) if n < _FIRST_WORD else b"", prompt, (), False)
