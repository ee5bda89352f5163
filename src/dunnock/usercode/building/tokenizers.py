"""A tokenizer that the user's code plainly holds."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dunnock.usercode.guard import user_code
from dunnock.usercode.importing.project import Project
from dunnock.usercode.importing.stand_ins import Missing
from dunnock.usercode.importing.top_level import TO_IDS, TO_TEXT, TOKENIZERS


@dataclass(frozen=True)
class CodeTokenizer:
    """The `encode` and `decode` functions of a script, or its table of characters."""

    to_ids: Callable[[str], Any]
    to_text: Callable[[list[int]], str]
    vocab_size: int | None

    def encode(self, text: str) -> list[int]:
        with user_code("Encoding the prompt"):
            return [int(each) for each in self.to_ids(text)]

    def decode(self, ids: Sequence[int]) -> str:
        with _decoding():
            return self.to_text(list(ids))


def _decoding() -> Any:
    """A failed look-up is how the model's padding rows are told from tokens."""
    return user_code("Decoding", passing=LookupError)


def guard_methods(tokenizer: Any) -> None:
    """In place and not by a wrapper, since the rest of it shows how it can be stored."""
    for name, guard in (("encode", user_code("Encoding the prompt")), ("decode", _decoding())):
        with contextlib.suppress(AttributeError):
            object.__setattr__(tokenizer, name, guard(getattr(tokenizer, name)))


def tokenizer_in(project: Project, module: torch.nn.Module) -> object:
    for names in (vars(module), vars(project.main), *map(vars, project.modules.values())):
        for each in map(names.get, TOKENIZERS):
            has_methods = hasattr(each, "encode") and hasattr(each, "decode")
            if has_methods and not isinstance(each, Missing | type):
                return each
        table = _table(names)
        if callable(names.get("encode")) and callable(names.get("decode")):
            tokenizer = CodeTokenizer(names["encode"], names["decode"], len(table) or None)
            if _works(tokenizer):
                return tokenizer
        if table and all(len(piece) == 1 for piece in table.values()):
            return _of_characters(table)
    return None


def _table(names: dict[str, Any]) -> dict[int, str]:
    for name in (*TO_IDS, *TO_TEXT):
        table = names.get(name)
        if isinstance(table, list | tuple | str):
            table = dict(enumerate(table))
        if isinstance(table, dict) and table:
            table = {number: piece for piece, number in table.items()} if name in TO_IDS else table
            if all(isinstance(k, int) and isinstance(v, str) for k, v in table.items()):
                return table
    return {}


def _of_characters(table: dict[int, str]) -> CodeTokenizer:
    ids = {piece: number for number, piece in table.items()}
    return CodeTokenizer(
        lambda text: [ids[each] for each in text],
        lambda numbers: "".join(table[each] for each in numbers),
        max(table) + 1,
    )


def _works(tokenizer: CodeTokenizer) -> bool:
    """The functions are defined even when the file that their table comes from is missing."""
    try:
        text = tokenizer.to_text([1, 2])
        return isinstance(text, str) and isinstance(tokenizer.encode(text), list)
    except Exception:
        return False
