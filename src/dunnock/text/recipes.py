"""Making a tokenizer again from its `Recipe`. These names and contents are a stored format."""

import base64
import json
from collections.abc import Callable

from dunnock.text.companions import Companions
from dunnock.text.llama2c import Llama2cTokenizer
from dunnock.text.ranks import RanksTokenizer
from dunnock.text.tokenizer import ByteTokenizer, Tokenizer
from dunnock.text.vocabulary import Characters, Words, checked_entries

Specials = dict[str, int]


def _huggingface(content: bytes, source: str, _: Specials) -> Tokenizer:
    from dunnock.text.huggingface import from_json

    return from_json(content.decode(), source, Companions())


def _sentencepiece(content: bytes, source: str, specials: Specials) -> Tokenizer:
    from dunnock.text.sentencepiece import SentencePieceTokenizer

    return SentencePieceTokenizer(content, source, Companions(specials, set(specials)))


def _tiktoken(content: bytes, source: str, specials: Specials) -> Tokenizer:
    record = json.loads(content)
    ranks = {base64.b64decode(piece): token for token, piece in record["ranks"]}
    state = {"pat_str": record["pattern"], "mergeable_ranks": ranks, "special_tokens": specials}
    return RanksTokenizer(state, source)


def _characters(content: bytes, source: str, specials: Specials) -> Tokenizer:
    return Characters(checked_entries(json.loads(content), source), source, specials)


def _words(content: bytes, source: str, specials: Specials) -> Tokenizer:
    return Words(checked_entries(json.loads(content), source), source, specials)


# Each takes the content, the source's name and the special tokens.
BUILDERS: dict[str, Callable[[bytes, str, Specials], Tokenizer]] = {
    "bytes": lambda *_: ByteTokenizer(),
    "huggingface": _huggingface,
    "sentencepiece": _sentencepiece,
    "tiktoken": _tiktoken,
    "llama2c": lambda content, source, _: Llama2cTokenizer(content, source),
    "characters": _characters,
    "words": _words,
}
