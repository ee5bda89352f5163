"""BPEs saved as a vocabulary and its merges, rebuilt in the tokenizers library."""

import re
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from dunnock.errors import DunnockError
from dunnock.text.companions import Companions
from dunnock.text.huggingface import byte_alphabet, from_json
from dunnock.text.tokenizer import SPACE_MARK, Tokenizer, checked_size
from dunnock.text.vocabulary import SPECIAL, checked_entries

_WORD_END = "</w>"
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_TOKEN = 1 << 12  # in bytes. Each merge of ids can double a length.


def joined(left: bytes, right: bytes) -> bytes:
    if len(left) + len(right) > _LONGEST_TOKEN:
        raise ValueError(f"a token is over {_LONGEST_TOKEN:,} bytes long")
    return left + right


def from_merges(
    pairs: list[tuple[Any, Any]], merges: Any, source: str, companions: Companions | None = None
) -> Tokenizer:
    """`merges` is the text of a merges.txt, or a list of its lines or of pairs.

    Neither records how text was first cut into words, but the marks in the vocabulary show which
    of the usual three ways it was.
    """
    if isinstance(merges, str):
        merges = [line for line in re.split(r"\r?\n", merges) if line and line[:8] != "#version"]
    companions = companions or Companions()
    vocabulary = {entry: token for token, entry in pairs if isinstance(entry, str)}
    try:
        joins = [tuple(each.split(" ") if isinstance(each, str) else each) for each in merges]
        made = {left + right for left, right in joins}
        if not made <= vocabulary.keys():
            raise ValueError("a merge gives a token that the vocabulary lacks")
        checked_entries(pairs, source)
        library, way = _library(vocabulary, joins, companions)
    except Exception as error:  # the library raises nothing narrower
        raise DunnockError(
            f"{source} and its merges are not a BPE that Dunnock can rebuild ({error!s:.100}). If "
            "it is a project's own kind, return its object from a function named with --code."
        ) from None
    names = [entry for entry in vocabulary if entry not in made and SPECIAL.fullmatch(entry)]
    library.add_special_tokens([name for name in names if not name.endswith(_WORD_END)])
    tokenizer = from_json(library.to_str(), source, companions)
    if companions.adds_start and tokenizer.start_token is not None:
        tokenizer.added_before = [tokenizer.start_token]
    if companions.adds_end and tokenizer.end_token is not None:
        tokenizer.added_after = [tokenizer.end_token]
    tokenizer.assumptions.append(f"{source} and its merges are taken to be {way}.")
    return tokenizer


def _library(
    vocabulary: dict[str, int], joins: list[tuple[str, ...]], companions: Companions
) -> tuple[Any, str]:
    unknown = next((name for name in ("<unk>", "[UNK]", "<UNK>") if name in vocabulary), None)
    settings: dict[str, str] = {"unk_token": unknown} if unknown else {}
    normalizer, adds_space = None, companions.adds_space
    if any(entry.endswith(_WORD_END) for entry in vocabulary if entry != _WORD_END):
        if _WORD_END in vocabulary:
            raise ValueError(f"{_WORD_END} is a token of its own")
        settings["end_of_word_suffix"] = _WORD_END
        steps = pre_tokenizers.BertPreTokenizer(), decoders.BPEDecoder(_WORD_END)
        way = "a BPE over words, which are split at spaces and punctuation"
    elif SPACE_MARK in vocabulary:
        steps = pre_tokenizers.Metaspace(), decoders.Metaspace()
        way = "a BPE in which \u2581 is a space, with one put before the text"
    elif companions.tokenizer_class.startswith("Qwen2"):
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PATTERN), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
        steps = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
        normalizer, way = normalizers.NFC(), "a byte-level BPE that splits text as Qwen2's does"
    elif "\u0120" in vocabulary:
        steps = pre_tokenizers.ByteLevel(add_prefix_space=adds_space), decoders.ByteLevel()
        way = "a byte-level BPE that splits text as GPT-2's does"
    else:
        raise ValueError("it has none of the usual marks for a space")
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, joins, **settings))
    library.normalizer, (library.pre_tokenizer, library.decoder) = normalizer, steps
    return library, way


def from_minbpe(text: str, source: str) -> Tokenizer:
    """Lines: a version, a pattern, a count of special tokens, those, and then a pair per merge."""
    entries = [bytes([token]) for token in range(256)]
    try:
        _, pattern, count, *lines = re.split(r"\r?\n", text.rstrip())
        specials = {name: int(token) for name, token in map(str.split, lines[: int(count)])}
        joins = []
        for left, right in map(str.split, lines[int(count) :]):
            joins.append((entries[int(left)], entries[int(right)]))
            entries.append(joined(*joins[-1]))
        return over_bytes(dict(enumerate(entries)), joins, specials, pattern, source)
    except Exception as error:  # the library raises nothing narrower
        raise DunnockError(
            f"{source} is not a sound minbpe model ({error!s:.100}). Copy it again."
        ) from None


def over_bytes(
    pieces: dict[int, bytes],
    joins: list[tuple[bytes, bytes]],
    specials: dict[str, int],
    pattern: str,
    source: str,
) -> Tokenizer:
    """An empty pattern leaves a text whole. What is unsound raises an exception of any class."""
    letters = {byte: letter for letter, byte in byte_alphabet().items()}

    def spelt(piece: bytes) -> str:
        return "".join(letters[byte] for byte in piece)

    vocabulary = {spelt(piece): token for token, piece in pieces.items()} | specials
    if len({*vocabulary.values()}) != len(pieces) + len(specials):
        raise ValueError("it has a token or an id twice")
    checked_size(max(vocabulary.values()) + 1, "it")
    merges = [(spelt(left), spelt(right)) for left, right in joins]
    if not vocabulary.keys() >= {*letters.values(), *map("".join, merges)}:
        raise ValueError("it lacks a byte, or what a merge gives")
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True))
    library.pre_tokenizer, library.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    library.add_special_tokens(list(specials))
    return from_json(library.to_str(), source, Companions())
