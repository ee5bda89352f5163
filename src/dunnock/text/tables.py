"""Finding a table of tokens in plain data, under the names that projects give it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dunnock.errors import DunnockError, listed
from dunnock.text.tokenizer import Tokenizer
from dunnock.text.vocabulary import SPECIAL, Characters, Words, checked_entries

# Names are matched in lower case, without their underscores.
_TEXT = r"(?:[cstw]|ch|char|character|word|tok|token|str|string|symbol|vocab)s?"
_ID = r"(?:i|id|idx|ix|ind|index|indice|int|num)s?"
_FROM_IDS = rf"{_ID}(?:2|to){_TEXT}"
MAPPING_NAMES = rf"{_TEXT}(?:2|to){_ID}|{_FROM_IDS}|(?:char|word|token)(?:index|indices|map)"
_OTHER_NAMES = r"vocab|vocabulary|chars|characters|charset|alphabet|words|tokens|tokenizer|encoder"
_TABLE = re.compile(
    rf"(?!special|added|stop).*(?:{MAPPING_NAMES}|{_OTHER_NAMES})(?:dict|map|list|table)?"
)
_IN_ORDER = re.compile(rf".*{_FROM_IDS}.*")
_DEPTH = 3
_WORD_PART = re.compile(r"(?:[ \u0120\u2581]|##)\w+|\w+(?:</w>|@@| )")


class Table(NamedTuple):
    pairs: list[tuple[Any, Any]]  # ids and entries, not yet checked
    ids_are_recorded: bool
    beside: Mapping[Any, Any]  # what holds the table


def plain_name(name: object) -> str:
    return re.sub(r"[_ -]", "", str(name).lower())


def tables_in(content: Any, name: str, *, may_be_bare: bool) -> list[Table]:
    """Those that record their ids come first. `may_be_bare` lets `content` itself be one."""
    found = _search(content, plain_name(name), {}, may_be_bare, _DEPTH)
    return sorted(found, key=lambda table: not table.ids_are_recorded)


def _search(
    content: Any, name: str, beside: Mapping[Any, Any], is_named: bool, depth: int
) -> Iterator[Table]:
    if is_named and (pairs := _pairs(content)):
        yield Table(pairs, isinstance(content, Mapping) or bool(_IN_ORDER.match(name)), beside)
    elif depth and isinstance(content, Mapping):
        for key, each in content.items():
            if isinstance(each, Mapping | list | tuple | str):
                name = plain_name(key)
                is_table = _TABLE.fullmatch(name) is not None
                yield from _search(each, name, content, is_table, depth - 1)
    elif depth and is_named and isinstance(content, list | tuple) and len(content) <= 4:
        for each in content:  # such as (stoi, itos)
            yield from _search(each, "", beside, not isinstance(each, str), depth - 1)


def _pairs(content: Any) -> list[tuple[Any, Any]]:
    """Empty if this is no table, such as a dict of sizes or a file's name."""
    if isinstance(content, str):
        is_alphabet = len(set(content)) == len(content) > 15
        return list(enumerate(content)) if is_alphabet else []
    if isinstance(content, list | tuple):
        return list(enumerate(content)) if all(isinstance(each, str) for each in content) else []
    if not isinstance(content, Mapping) or len(content) < 2:
        return []
    pairs = []
    if all(type(token) is int for token in content.values()):
        pairs = [(token, entry) for entry, token in content.items()]
    elif all(re.fullmatch("[0-9]{1,9}", str(token)) for token in content):  # JSON's keys are text
        pairs = [(int(token), entry) for token, entry in content.items()]
    ids = {token for token, _ in pairs}
    is_dense = 2 * len(ids) > len(pairs) and 2 * len(ids) + 8 > max(ids)
    return pairs if is_dense and all(isinstance(entry, str | bytes) for _, entry in pairs) else []


def from_table(table: Table, source: str) -> Tokenizer:
    if merges := next((v for k, v in table.beside.items() if "merges" in plain_name(k)), None):
        from dunnock.text.merges import from_merges

        return from_merges(table.pairs, merges, source)
    entries = checked_entries(table.pairs, source)
    words = [entry for entry in entries.values() if len(entry) > 1 and not SPECIAL.fullmatch(entry)]
    if len(parts := list(filter(_WORD_PART.fullmatch, words))) > len(words) / 20:
        raise DunnockError(
            f"{source} holds parts of words, such as {listed(map(repr, parts[:3]))}, but not how "
            "to split a text into them. Put its merges.txt beside it, or name the whole tokenizer."
        )
    tokenizer = Words(entries, source) if words else Characters(entries, source)
    tokenizer.ids_are_recorded = table.ids_are_recorded
    if not table.ids_are_recorded:
        tokenizer.assumptions.append(f"The tokens of {source} are numbered in order, from 0.")
    return tokenizer
