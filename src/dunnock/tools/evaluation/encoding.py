"""Token ids of a long text, a piece at a time, as if it were encoded whole."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from dunnock.text import Tokenizer

Encode = Callable[[str], list[int]]

_MARGIN = 512  # characters on either side of a cut that are taken to affect its tokens
_CUTS_TRIED = 8
_WORD_END = re.compile(r"(?<=\S)(?=\s)")


def special_names(tokenizer: Tokenizer) -> re.Pattern[str]:
    names = sorted(filter(None, tokenizer.specials), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")


def with_specials(tokenizer: Tokenizer, encode: Callable[[str, bool], list[int]]) -> Encode:
    """Reads special tokens by their names. `encode` is told if its text is the first."""
    names = special_names(tokenizer)

    def encode_all(text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(names.split(text)):
            if index % 2:
                ids.append(tokenizer.specials[part])
            elif part:
                ids += encode(part, index == 0)
        return ids

    return encode_all


def in_pieces(parts: Iterable[str], encode: Encode) -> Iterator[tuple[str, list[int]]]:
    """Consecutive pieces of the text, each with its ids.

    A tokenizer merges across any place and marks the start of a text, so a piece cannot be
    encoded alone. Each is encoded behind the end of the one before, whose ids are then dropped.
    """
    text, given_characters, given_ids, due = "", 0, 0, 4 * _MARGIN
    for part in parts:
        text += part
        if len(text) < due:
            continue
        ids = encode(text[: (end := _word_end(text, len(text) - _MARGIN // 2))])
        for start, cut in _cuts(text, end):
            if cut <= given_characters:
                continue
            # The cut will do if a fresh start just before it gives the same ids after it.
            before, both = encode(text[start:cut]), encode(text[start:end])
            after = both[len(before) :]
            if after and before + after == both and ids[-len(after) :] == after:
                yield text[given_characters:cut], ids[given_ids : -len(after)]
                text, given_characters, given_ids = text[start:], cut - start, len(before)
                due = 4 * _MARGIN
                break
        else:
            due = 2 * len(text)  # which keeps the time linear
    if len(text) > given_characters:
        yield text[given_characters:], encode(text)[given_ids:]


def _cuts(text: str, end: int) -> Iterator[tuple[int, int]]:
    """Where to start afresh, and where to cut: after words, and failing that, anywhere."""
    latest = end - _MARGIN
    ends = [match.start() for match in _WORD_END.finditer(text, latest - _MARGIN, latest)]
    anywhere = range(latest, latest - _CUTS_TRIED, -1)
    for cut in itertools.chain(ends[::-1][:_CUTS_TRIED], anywhere):
        yield _word_end(text, cut - _MARGIN), cut


def _word_end(text: str, place: int) -> int:
    """Half a word may be unknown to a vocabulary of words, so this is the end of one nearby."""
    found = _WORD_END.search(text, place, place + _MARGIN // 2)
    return found.start() if found else place
