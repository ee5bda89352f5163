"""SentencePiece's `tokenizer.model`, through its library."""

import sentencepiece

from dunnock.errors import DunnockError
from dunnock.text.companions import Companions
from dunnock.text.panics import unsound
from dunnock.text.tokenizer import SPACE_MARK, PieceTokenizer, Recipe


class SentencePieceTokenizer(PieceTokenizer):
    def __init__(self, content: bytes, source: str, companions: Companions) -> None:
        self._library = library = sentencepiece.SentencePieceProcessor()
        self.source = source
        try:
            library.LoadFromSerializedProto(content)
            opening = "".join(library.EncodeAsPieces("a"))
        except (RuntimeError, ValueError):
            raise DunnockError(
                f"{source} is not a sound SentencePiece model. Copy it again, or name a "
                "tokenizer.json."
            ) from None
        self._own_size = library.GetPieceSize()
        specials = {
            self._text_of(token): token
            for token in range(self._own_size)
            if library.IsControl(token) or library.IsUnknown(token)
        } | {
            name: token
            for name, token in companions.added.items()
            if token >= self._own_size or name in companions.special
        }
        self._names = {token: name for name, token in specials.items()}
        super().__init__(source, max(self._own_size, max(self._names, default=0) + 1), specials)

        self.token_names = dict(companions.token_names)
        self.chat_template = companions.chat_template
        self.unknown_token = library.unk_id()
        self.dummy_prefix = opening.startswith(SPACE_MARK)
        self.start_token = specials.get(self.token_names.get("bos_token", ""), library.bos_id())
        self.end_token = specials.get(self.token_names.get("eos_token", ""), library.eos_id())
        if self.start_token < 0:
            self.start_token = None
        elif companions.adds_start is not False:
            self.added_before = [self.start_token]
        if self.end_token < 0:
            self.end_token = None
        elif companions.adds_end:
            self.added_after = [self.end_token]

        for role, token in (("bos_token", self.start_token), ("eos_token", self.end_token)):
            if token in self._names:
                self.token_names[role] = self._names[token]

    def recipe(self) -> Recipe:
        return Recipe("sentencepiece", self._library.serialized_model_proto())

    def _encode(self, text: str, first: bool) -> list[int]:
        return list(self._library.EncodeAsIds(text))

    def _entry(self, name: str) -> int | None:
        token: int = self._library.PieceToId(name)
        return None if self._library.IsUnknown(token) else token

    def _text_of(self, token: int) -> str:
        try:
            return str(self._library.IdToPiece(token))
        except UnicodeDecodeError as error:  # which the library does not check as it loads
            raise unsound(error, self.source) from None

    def _piece(self, token: int) -> bytes:
        if token in self._names or token >= self._own_size:
            return self._names.get(token, "").encode()
        entry = self._text_of(token)
        if self._library.IsByte(token):  # spelled <0x41>
            return bytes.fromhex(entry[3:5])
        return entry.replace(SPACE_MARK, " ").encode()
