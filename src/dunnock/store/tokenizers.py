"""The stored form of a tokenizer: its recipe, and its special tokens and their roles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.checkpoints import Tensor
from dunnock.errors import DunnockError, shown
from dunnock.store.container import NewerError, entry_of
from dunnock.store.fields import require, tensor_of, typed, whole
from dunnock.store.matrices import Entries
from dunnock.text import Tokenizer
from dunnock.text.recipes import BUILDERS
from dunnock.text.two_sided import TwoSided

_ROLES = ("start_token", "end_token", "unknown_token")


def can_store(tokenizer: Tokenizer) -> bool:
    """False only for a user's own object that behaves as no kind that Dunnock knows."""
    return tokenizer.storable is not None


def write_tokenizer(tokenizer: Tokenizer, entries: Entries) -> dict[str, object]:
    if (known := tokenizer.storable) is None:
        raise DunnockError(
            f"The tokenizer is {tokenizer.source}, which cannot be stored without its code. Save "
            "it as a tokenizer.json, a SentencePiece model or a table, and pass that file with "
            "--tokenizer."
        )
    if isinstance(known, TwoSided):
        return {"kind": "two_sided", "english": write_tokenizer(known.english, entries)}
    kind, content = known.recipe()
    return {
        "kind": kind,
        "content": entries.add(entry_of(content)),
        "specials": known.specials,
        "added_before": known.added_before,
        "added_after": known.added_after,
        **{role: getattr(known, role) for role in _ROLES},
        "token_names": known.token_names,
        "chat_template": known.chat_template,
    }


def read_tokenizer(record: Any, tensors: Mapping[str, Tensor], path: Path) -> Tokenizer:
    if (kind := typed(record["kind"], str)) == "two_sided":
        require(record["english"]["kind"] != kind, "its tokenizer has too many sides")
        return TwoSided(read_tokenizer(record["english"], tensors, path))
    if kind not in BUILDERS:
        raise NewerError(f"a tokenizer of the kind {shown(kind)}")
    content = tensor_of(tensors[record["content"]], [np.uint8], (None,)).read().tobytes()
    specials = {name: whole(token) for name, token in typed(record["specials"], dict).items()}
    tokenizer = BUILDERS[kind](content, f"the one in {path}", specials)

    def token(value: object) -> int:
        return whole(value, 0, tokenizer.size)

    tokenizer.specials = {name: token(value) for name, value in specials.items()}
    tokenizer.added_before = list(map(token, typed(record["added_before"], list)))
    tokenizer.added_after = list(map(token, typed(record["added_after"], list)))
    for role in _ROLES:
        setattr(tokenizer, role, None if record[role] is None else token(record[role]))
    names, template = typed(record["token_names"], dict), record["chat_template"]
    tokenizer.token_names = {role: typed(name, str) for role, name in names.items()}
    tokenizer.chat_template = None if template is None else typed(template, str)
    return tokenizer
