"""Home-made BPEs over bytes, saved as plain data: merges, and perhaps a table and a pattern."""

import re
from collections.abc import Mapping
from typing import Any

from dunnock.errors import DunnockError
from dunnock.text.merges import joined, over_bytes
from dunnock.text.tables import plain_name, tables_in
from dunnock.text.tokenizer import Tokenizer

_GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ACROSS_WORDS = re.compile(rb"\S ")


def from_byte_merges(content: Mapping[Any, Any], merges: Any, source: str) -> Tokenizer | None:
    """None if it is of another kind, as when its tokens are text."""
    table = next(filter(None, map(_table_of_bytes, content.values())), None)
    if not table and (tables_in(content, "", may_be_bare=False) or not _are_ids(merges)):
        return None
    notes = []
    try:
        if not table:
            table = _numbered(merges)
            notes.append(f"The first 256 tokens of {source} are taken to be the bytes, in order.")
        joins = [(table[a], table[b]) if type(a) is int else (a, b) for a, b in _in_order(merges)]
        specials = _specials(_entry(content, "special(token)?s?") or {}, table)
        pieces = {token: piece for token, piece in table.items() if token not in specials.values()}
        pattern = _entry(content, ".*(pattern|regex|patstr)")
        if pattern is None:
            is_split = not any(_ACROSS_WORDS.search(left + right) for left, right in joins)
            pattern = _GPT2_PATTERN if is_split else ""
            way = "as GPT-2's does" if is_split else "nowhere"
            notes.append(f"{source} records no pattern, so it is taken to split text {way}.")
        tokenizer = over_bytes(pieces, joins, specials, pattern, source)
    except Exception as error:  # the library raises nothing narrower
        raise DunnockError(
            f"{source} holds merges, but is not a BPE that Dunnock can rebuild "
            f"({type(error).__name__}: {error!s:.100})."
        ) from None
    tokenizer.assumptions += notes
    return tokenizer


def _entry(content: Mapping[Any, Any], name: str) -> Any:
    return next((v for k, v in content.items() if re.fullmatch(name, plain_name(k))), None)


def _table_of_bytes(entry: object) -> dict[int, bytes]:
    if isinstance(entry, list):
        entry = dict(enumerate(entry))
    if isinstance(entry, Mapping) and len(entry) >= 256:
        for table in (dict(entry), {v: k for k, v in entry.items() if type(v) is int}):
            if table and all(type(k) is int and type(v) is bytes for k, v in table.items()):
                return table
    return {}


def _are_ids(merges: Any) -> bool:
    return all(
        isinstance(pair, list | tuple) and [type(each) for each in pair] == [int, int]
        for pair in merges
    )


def _in_order(merges: Any) -> list[Any]:
    return sorted(merges, key=merges.__getitem__) if isinstance(merges, Mapping) else list(merges)


def _numbered(merges: Any) -> dict[int, bytes]:
    """A dict gives each merge its id, unless it counts from 0, as ranks do."""
    table = {token: bytes([token]) for token in range(256)}
    has_ids = isinstance(merges, Mapping) and min(merges.values()) >= 256
    for token, pair in enumerate(_in_order(merges), 256):
        table[merges[pair] if has_ids else token] = joined(table[pair[0]], table[pair[1]])
    return table


def _specials(recorded: Any, table: Mapping[int, bytes]) -> dict[str, int]:
    if not isinstance(recorded, Mapping):
        ids = {piece: token for token, piece in table.items()}
        recorded = {n: ids[n if isinstance(n, bytes) else n.encode()] for n in recorded}
    specials = {n.decode() if isinstance(n, bytes) else n: token for n, token in recorded.items()}
    if any(table.get(token, name.encode()) != name.encode() for name, token in specials.items()):
        raise ValueError("a special token has the id of another")
    return specials
