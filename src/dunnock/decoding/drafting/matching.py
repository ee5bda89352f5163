"""Where a text last ended as it does now. Tokens are letters here, as a string needs no index."""

import sys

LONGEST_MATCH = 16
_WINDOW = 1 << 14  # tokens that are searched, at least


def letter(token: int) -> str:
    return chr(token % sys.maxunicode)


class Letters:
    """The end of a text that only grows."""

    def __init__(self) -> None:
        self._letters = ""
        self._read = 0

    def of(self, text: list[int]) -> str:
        self._letters += "".join(map(letter, text[max(self._read, len(text) - _WINDOW) :]))
        if len(self._letters) > 2 * _WINDOW:
            self._letters = self._letters[-_WINDOW:]
        self._read = len(text)
        return self._letters


def longest_match(letters: str) -> tuple[int, int]:
    """The length of the longest ending that occurred before, and how far back it last did."""
    length, end = 0, len(letters)
    while length < LONGEST_MATCH:
        if (found := letters.rfind(letters[-length - 1 :], 0, end - 1)) < 0:
            break
        length, end = length + 1, found + length + 1
        while length < min(end, LONGEST_MATCH) and letters[end - length - 1] == letters[~length]:
            length += 1
    return length, len(letters) - end


def hints(letters: str, count: int) -> list[tuple[int, int]]:
    """After each of the last tokens: what followed the longest match, and that match's length."""
    found = []
    for end in range(len(letters) - count + 1, len(letters) + 1):
        length, distance = longest_match(letters[:end])
        found.append((ord(letters[end - distance]) if length else 0, length))
    return found
