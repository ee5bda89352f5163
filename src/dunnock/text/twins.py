"""For a user's own tokenizer object, one of a known kind that behaves as it does.

Code cannot be proved equal by running it, so a candidate must agree on every token, on runs of
tokens, and on texts that show up the usual extra steps: case, spacing, accents and unknown text.
"""

import random
import string
from collections.abc import Callable, Iterable, Iterator

from dunnock.errors import DunnockError
from dunnock.text.tokenizer import ByteTokenizer, Tokenizer
from dunnock.text.vocabulary import Characters

_TEXTS = (
    "Hello, World! It's 12:30, and they've 1,234.5 apples (or SO).",
    "  two  spaces\tand a tab \n\nand new lines\r\n",
    "naïve cafe\u0301 \u2018Über\u2019 \u2014 \ufb01n\u00a0\uff21 Привет 小鳥 🐦",
)
_RUNS = 64


def find_twin(own: Tokenizer, held: Iterable[Tokenizer]) -> Tokenizer | None:
    """`held` are the libraries' tokenizers that the object keeps as attributes."""
    for twin in _candidates(own, held):
        # The object marks no token as a start or an end, so neither may its twin.
        twin.added_before, twin.added_after = [], []
        twin.start_token = twin.end_token = twin.chat_template = None
        if twin.size == own.size and _agrees(own, twin):
            return twin
    return None


def _tried(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except DunnockError:
        return None


def _candidates(own: Tokenizer, held: Iterable[Tokenizer]) -> Iterator[Tokenizer]:
    yield from held
    yield ByteTokenizer()
    entries = {n: str(_tried(own.decode, [n]) or "") for n in range(own.size)}
    specials = {entry: n for n, entry in entries.items() if len(entry) > 1}
    if entries and len(specials) <= len(entries) // 2:
        table = Characters(entries, own.source, specials)
        table.unknown_token = None
        match _tried(_bare(own), "\U0010fffd"):  # a character of no table
            case [int(token)]:
                table.unknown_token = token
        yield table


def _bare(tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    """Its encoding, without a notice for each unknown character."""

    def encode(text: str) -> list[int]:
        if not all(map(tokenizer._knows, text)):
            raise DunnockError("It would drop a character.")
        return tokenizer._encode(text, True)

    return encode


def _is_same_text(theirs: object, ours: str, twin: Tokenizer) -> bool:
    """Of the spaces that open a text, SentencePiece drops more than the one that it added."""
    if getattr(twin, "dummy_prefix", False) and isinstance(theirs, str):
        return theirs.lstrip(" ") == ours.lstrip(" ")
    return theirs == ours


def _agrees(own: Tokenizer, twin: Tokenizer) -> bool:
    """Where the object silently drops a character, the twin may refuse it by name."""
    generator = random.Random(0)
    plain = sorted(set(range(twin.size)) - {*twin.specials.values()})
    used = [token for token in plain if twin.decode([token])]  # ids may have gaps
    runs = [[token] for token in plain]
    runs += [generator.choices(used, k=2 + length) for length in range(_RUNS if used else 0)]
    texts = [*_TEXTS, *string.printable, *"".join(_TEXTS)]
    for ids in runs:
        text = twin.decode(ids)
        # Decoders differ in what they make of half a character, which no finished text has.
        if "\ufffd" not in text:
            if not _is_same_text(_tried(own.decode, ids) or "", text, twin):
                return False
            texts.append(text)
    texts += ["".join(filter(twin._knows, text)) for text in _TEXTS]
    return all(
        (_tried(_bare(own), text) or None) == (_tried(_bare(twin), text) or None)
        for text in dict.fromkeys(texts)
        if len(text) == 1 or all(map(twin._knows, text))
    )
