"""What `tokenizer_config.json` and its kin say about the tokenizer beside them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dunnock.errors import DunnockError
from dunnock.files import read_json, read_text

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token")


@dataclass
class Companions:
    added: dict[str, int] = field(default_factory=dict)
    special: set[str] = field(default_factory=set)
    token_names: dict[str, str] = field(default_factory=dict)  # "bos_token" to "<s>", and so on
    chat_template: str | None = None
    adds_start: bool = True
    adds_end: bool = False


def read_companions(folder: Path) -> Companions:
    config, added = (
        read_json(path) if path.exists() else {}
        for path in (folder / "tokenizer_config.json", folder / "added_tokens.json")
    )
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = read_text(folder / "chat_template.jinja")
    try:
        listed = config.get("added_tokens_decoder") or {}
        names = {role: _name(config[role]) for role in _ROLES if config.get(role)}
        return Companions(
            {_name(name): _id(token) for name, token in added.items()}
            | {_name(entry): _id(token) for token, entry in listed.items()},
            {_name(entry) for entry in listed.values() if entry.get("special")} | {*names.values()},
            names,
            default_template(config.get("chat_template")),
            config.get("add_bos_token") is not False,
            config.get("add_eos_token") is True,
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise DunnockError(
            f"The tokens or the chat template in {folder / 'tokenizer_config.json'} or "
            "added_tokens.json are damaged. Copy those files again."
        ) from None


def default_template(recorded: Any) -> str | None:
    """There may be several, by name."""
    if isinstance(recorded, list):
        recorded = {entry["name"]: entry["template"] for entry in recorded}
    template = recorded.get("default") if isinstance(recorded, dict) else recorded
    return template if isinstance(template, str) else None


def _name(entry: Any) -> str:
    """Older files describe a token as an object."""
    name = entry if isinstance(entry, str) else str(entry["content"])
    name.encode()  # JSON can spell half a character
    return name


def _id(recorded: Any) -> int:
    if (token := int(recorded)) < 0:
        raise ValueError("an id is negative")
    return token
