"""What `tokenizer_config.json` and its kin say about the tokenizer beside them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dunnock.errors import DunnockError
from dunnock.files import read_json, read_text

_ROLES = (
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
    "sep_token",
    "cls_token",
    "mask_token",
)
_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


@dataclass
class Companions:
    added: dict[str, int] = field(default_factory=dict)
    special: set[str] = field(default_factory=set)
    token_names: dict[str, str] = field(default_factory=dict)  # "bos_token" to "<s>", and so on
    chat_template: str | None = None
    adds_start: bool | None = None  # each kind of tokenizer has its own habit
    adds_end: bool = False
    adds_space: bool = False  # before the text of a byte-level BPE
    tokenizer_class: str = ""  # of transformers


def read_companions(folder: Path) -> Companions:
    paths = [folder / name for name in (_CONFIG, _MAP, _ADDED)]
    config, roles, added = (read_json(path) if path.exists() else {} for path in paths)
    if "added_tokens_decoder" not in config:  # only then does transformers read the map
        config |= roles
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = read_text(folder / "chat_template.jinja")
    try:
        entries = config.get("added_tokens_decoder") or {}
        names = {role: _name(config[role]) for role in _ROLES if config.get(role)}
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
        special = [*names.values(), *(extra.values() if isinstance(extra, dict) else extra)]
        special += [entry for entry in entries.values() if entry.get("special")]
        return Companions(
            {_name(name): _id(token) for name, token in added.items()}
            | {_name(entry): _id(token) for token, entry in entries.items()},
            set(map(_name, special)),
            names,
            default_template(config.get("chat_template")),
            config.get("add_bos_token"),
            config.get("add_eos_token") is True,
            config.get("add_prefix_space") is True,
            str(config.get("tokenizer_class", "")),
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        files = " or ".join(str(path) for path in paths if path.exists())
        raise DunnockError(
            f"The tokens or the chat template in {files} are damaged. Copy the tokenizer again."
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
