"""Incremental decoding: tokens in, whole characters out."""

import codecs
from collections.abc import Callable, Container, Sequence
from typing import Protocol

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_REPLACEMENT = "\ufffd"


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class TextStream(Protocol):
    """The text that follows a prompt. It does not depend on how tokens are grouped into pushes.

    `copy.copy` gives a stream that goes its own way.
    """

    def push(self, tokens: Sequence[int]) -> str: ...
    def finish(self) -> str:
        """Whatever was held back. An unfinished character becomes U+FFFD."""


class ByteStream:
    """For tokenizers in which each token stands for fixed bytes."""

    def __init__(
        self,
        piece: Callable[[int], bytes],
        prompt: Sequence[int],
        specials: Container[int],
        dummy_prefix: bool,
    ) -> None:
        self._piece = piece
        self._specials = specials
        # SentencePiece puts a space before the whole text, which is no part of it.
        self._drop_space = dummy_prefix and all(token in specials for token in prompt)
        self._held = b""
        self.push(prompt[-_LONGEST_CHARACTER:])  # ids may stop in the middle of a character

    def push(self, tokens: Sequence[int]) -> str:
        content = bytearray(self._held)
        for token in tokens:
            piece = self._piece(token)
            if self._drop_space and token not in self._specials:
                self._drop_space = False
                piece = piece.removeprefix(b" ")
            content += piece
        text, used = codecs.utf_8_decode(content, "replace", False)
        self._held = bytes(content[used:])
        return text

    def finish(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


class WindowStream:
    """For any other decoder: what a token adds to the decoding of the few before it."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._shown = list(prompt[-2 * _LONGEST_CHARACTER :])
        self._held: list[int] = []

    def push(self, tokens: Sequence[int]) -> str:
        texts = []
        for token in tokens:
            self._held = [*self._held, token]
            unfinished = self._decode(self._shown + self._held).endswith(_REPLACEMENT)
            if not unfinished or len(self._held) > 4 * _LONGEST_CHARACTER:
                texts.append(self.finish())
        return "".join(texts)

    def finish(self) -> str:
        before, after = self._decode(self._shown), self._decode(self._shown + self._held)
        self._shown = (self._shown + self._held)[-2 * _LONGEST_CHARACTER :]
        self._held = []
        # A decoder that tidies spaces may rewrite the end of what is already out.
        return after[shared_length(before, after) :]
