"""A corpus as one model reads it: its ids, and the bytes that they stand for."""

from collections.abc import Iterator

from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError, listed, shown
from dunnock.notices import notice
from dunnock.options import resolve
from dunnock.text.tokenizer import PieceTokenizer
from dunnock.tools.evaluation.corpus import Corpus
from dunnock.tools.evaluation.encoding import in_pieces, special_names, with_specials


def opening_of(speaker: Speaker) -> list[int]:
    """The special tokens that the model expects before any text. Its template may have more."""
    template = speaker.template(resolve({}, speaker.defaults))
    if not template.is_continuation:
        notice(
            f"This model's template, {shown(speaker.defaults['template'])}, is not applied here. "
            "If it only answers prompts, exact match on prompts and answers suits it better."
        )
    return template.opening


class Tokens:
    """Iterating gives runs of ids: first those that are never scored, and then the rest."""

    def __init__(self, speaker: Speaker, corpus: Corpus, *, specials: bool) -> None:
        self._speaker, self._corpus, self._specials = speaker, corpus, specials
        self._tokenizer = tokenizer = speaker.tokenizer
        start = [] if speaker.start_token is None else [speaker.start_token]
        self._opening = opening_of(speaker) or start
        self.unscored = len(self._opening) or 1  # with no start token, nothing predicts the first
        self.count = self.bytes = 0  # of those that are scored, so far
        self._bytes_read = 0
        self._names = special_names(tokenizer)
        # The tokenizer's own checks would name no line, and give their notes for every piece.
        self._encode = (
            with_specials(tokenizer, tokenizer._encode)
            if specials
            else lambda text: tokenizer._encode(text, True) if text else []
        )
        self._check_characters()

    @property
    def expected(self) -> float:
        """How many will be scored, if the rest of the text is like what has been read."""
        return max(self.count, 1) * self._corpus.size / max(self._bytes_read, 1)

    def __iter__(self) -> Iterator[list[int]]:
        tokenizer, unknown = self._tokenizer, 0
        is_first, seen = not self._opening, set[str]()
        yield self._opening
        for text, ids in in_pieces(self._corpus.parts(), self._encode):
            self._bytes_read += (size := len(text.encode()))
            self.count, self.bytes = self.count + len(ids), self.bytes + size
            names = self._names.findall(text)
            if self._specials:
                self.bytes -= sum(len(name.encode()) for name in names if self._is_marker(name))
            for name in sorted(set(names) - seen) if not self._specials else ():
                self._note_name(name, ids)
                seen.add(name)
            if is_first and ids:
                is_first = False
                self.count, self.bytes = self.count - 1, self.bytes - self._size_of(ids[0], text)
            if tokenizer.unknown_token is not None:
                unknown += ids.count(tokenizer.unknown_token)
            yield self._speaker._known(ids)
        if unknown:
            notice(
                f"The tokenizer reads {unknown:,} of {self.count:,} tokens as 'unknown', "
                "which is easier to predict than what they stand for."
            )

    def _is_marker(self, name: str) -> bool:
        """The token for the unknown stands for text, as no other special token does."""
        return self._tokenizer.specials[name] != self._tokenizer.unknown_token

    def _size_of(self, token: int, text: str) -> int:
        """The bytes of a text that its first token stands for."""
        tokenizer = self._tokenizer
        if token in tokenizer._markers.values():
            return 0
        if token == tokenizer.unknown_token:
            return len(text[0].encode())
        if not isinstance(tokenizer, PieceTokenizer):
            return len(tokenizer.decode([token]).encode())
        piece = tokenizer.piece(token)
        return len(piece.removeprefix(b" ") if tokenizer.dummy_prefix else piece)

    def _note_name(self, name: str, ids: list[int]) -> None:
        if not self._is_marker(name):
            return
        where = f"{self._corpus.path} holds {name!r}, the name of a special token"
        if self._tokenizer.specials[name] in ids:
            raise DunnockError(
                f"{where}, and this tokenizer can read it only as that. Give --specials if it is "
                "meant so, or remove it."
            )
        notice(f"{where}. It is read as plain text; --specials reads it as the token.")

    def _check_characters(self) -> None:
        tokenizer, corpus = self._tokenizer, self._corpus
        lacking = {c: line for c, line in corpus.first_lines.items() if not tokenizer._knows(c)}
        if lacking and self._specials:  # those within names need no token
            plain = set[str]()
            for text, _ in in_pieces(corpus.parts(), with_specials(tokenizer, _code_points)):
                plain.update(self._names.sub("", text))
            lacking = {c: line for c, line in lacking.items() if c in plain}
        if lacking:
            places = (f"{character!r} (line {line})" for character, line in lacking.items())
            raise DunnockError(
                f"The tokenizer ({tokenizer.source}) has no token for these characters of "
                f"{corpus.path}: {listed(places)}. Remove or replace them."
            )


def _code_points(text: str, _: bool) -> list[int]:
    return list(map(ord, text))
