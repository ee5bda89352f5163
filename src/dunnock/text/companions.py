"""What `tokenizer_config.json` and `added_tokens.json` say about the tokenizer beside them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dunnock.errors import DunnockError
from dunnock.files import read_json


@dataclass
class Companions:
    added: dict[str, int] = field(default_factory=dict)
    start_name: str | None = None
    end_name: str | None = None
    adds_start: bool = True
    adds_end: bool = False


def read_companions(folder: Path) -> Companions:
    config, added = (
        read_json(path) if path.exists() else {}
        for path in (folder / "tokenizer_config.json", folder / "added_tokens.json")
    )
    try:
        listed = config.get("added_tokens_decoder") or {}
        return Companions(
            {name: int(token) for name, token in added.items()}
            | {str(_name(entry)): int(token) for token, entry in listed.items()},
            _name(config.get("bos_token")),
            _name(config.get("eos_token")),
            config.get("add_bos_token") is not False,
            config.get("add_eos_token") is True,
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DunnockError(
            f"The added tokens in {folder / 'tokenizer_config.json'} or added_tokens.json are "
            "damaged. Copy those files again."
        ) from None


def _name(entry: Any) -> str | None:
    """Older files describe a token as an object."""
    return entry if entry is None or isinstance(entry, str) else str(entry["content"])
