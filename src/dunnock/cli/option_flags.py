"""One flag per option, derived from the `Options` dataclass."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from dunnock.cli.option_values import FROM_FILES, flag_of, from_flags, from_line, kind_of
from dunnock.errors import DunnockError, listed, shown
from dunnock.options import (
    FIELDS,
    TRUNCATIONS,
    Choice,
    Flag,
    Function,
    Integer,
    Kind,
    Number,
    Options,
    Pair,
    Several,
    Table,
    Token,
    checked_options,
)

# What `-k` means depends on whether beams are in force, which is known once the model is loaded.
SHORT_K = "-k"
SHOW = "show"

_OTHER_SPELLINGS = {
    "max_tokens": ["-n"],
    "temperature": ["-t"],
    "top_k": [SHORT_K],
    "repetition_penalty": ["-r"],
    "samples": ["-s", "--num-samples"],
    "beams": ["--beam"],
}
_NAMES = {
    flag: name for name in FIELDS for flag in (flag_of(name), *_OTHER_SPELLINGS.get(name, ()))
}
_PLACEHOLDERS = {
    "dynatemp": "LOW,HIGH",
    "draft": "lookup|self|HEAD|MODEL",
    "drugs": "KIND=X",
    "drugs_shape": "DEPTH:RATIO",
    "order": "STAGE,...",
    **dict.fromkeys(FROM_FILES, "FILE"),
}
_LIKE_A_FLAG = re.compile(r"--|(?!-inf)--?[a-zA-Z][\w-]*(=.*)?", re.DOTALL)


class _Collect(argparse.Action):
    """Keeps the text of each use of a flag, with the spelling that was used."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        text = "--" if values == [] else values  # argparse drops the value of --stop=--
        uses = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, [*uses, (option_string, text)])


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options", "A model's own defaults replace those shown.")
    for name, field in FIELDS.items():
        kind, meaning = kind_of(name), field.metadata["meaning"]
        flags = sorted([flag_of(name), *_OTHER_SPELLINGS.get(name, [])], key=len)
        settings: dict[str, Any] = {
            "action": _Collect,
            "metavar": _PLACEHOLDERS.get(name) or _placeholder(kind),
        }
        if isinstance(kind, Flag):
            settings = {"action": "store_true"}
        elif isinstance(kind, Several | Table):
            meaning += " Repeatable."
        elif field.default is not None:
            meaning += f" Default: {field.default}."
        if name == "top_k":
            meaning += " Under beams, -k is --show."
        group.add_argument(*flags, dest=name, default=None, help=meaning, **settings)
        if _can_be_emptied(name):
            group.add_argument(flag_of(f"no_{name}"), action="store_true", help="Use none at all.")


def _can_be_emptied(name: str) -> bool:
    return isinstance(kind_of(name), Several) and FIELDS[name].default != ()


def _placeholder(kind: Kind) -> str:
    match kind:
        case Several():
            return _placeholder(kind.each)
        case Pair():
            return f"{_placeholder(kind.first)},{_placeholder(kind.second)}"
        case Table():
            return f"{_placeholder(kind.keys)}=X"
        case Choice():
            return "|".join(kind.choices)
        case Function():
            return "|".join([*kind.names, "FILE.py:FUNCTION"])
    return {Integer: "N", Number: "X", Token: "TOKEN"}.get(type(kind), "TEXT")


def with_values_attached(arguments: Sequence[str]) -> list[str]:
    """argparse takes a value such as -1e-3 or -?\\d+ for a flag, unless it follows an `=`."""
    attached: list[str] = []
    for argument in arguments:
        name = _NAMES.get(attached[-1]) if attached and "--" not in attached else None
        is_awaited = name is not None and not isinstance(kind_of(name), Flag)
        if is_awaited and argument.startswith("-") and not _LIKE_A_FLAG.fullmatch(argument):
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options on a command line, unchecked, and `SHORT_K` and `SHOW` if they are there."""
    given: dict[str, Any] = {}
    for name in FIELDS:
        uses = getattr(arguments, name)
        if _can_be_emptied(name) and getattr(arguments, f"no_{name}"):
            if uses:
                raise DunnockError(
                    f"{flag_of(name)} and {flag_of(f'no_{name}')} conflict. Give one of them."
                )
            given[name] = ()
        elif uses is True:
            given[name] = True
        elif uses:
            key = SHORT_K if uses[-1][0] == SHORT_K else name
            given[key] = from_flags(name, [text for _, text in uses])
    return given if arguments.show is None else given | {SHOW: arguments.show}


def parse_option(text: str) -> tuple[str, object]:
    """NAME VALUE or NAME=VALUE, as typed after /set. With no value, the option is unset."""
    spelling, _, value = re.sub(r"^(\S+?)(\s*=\s*|\s+)", r"\1=", text.strip()).partition("=")
    word = spelling.lstrip("-").replace("-", "_")
    if word == SHOW or spelling == SHORT_K:
        return SHOW if word == SHOW else SHORT_K, from_line("top_k", value) if value else None
    name = _NAMES.get(spelling) or _NAMES.get(flag_of(word), word)
    checked_options({name: None})
    return name, from_line(name, value) if value else None


def in_force(options: Options) -> str:
    """The options that have an effect, in one line."""
    always = {"max_tokens", "temperature", "top_k"}
    idle: set[str] = set()
    if options.temperature == 0 or options.beams > 1:
        idle |= {*TRUNCATIONS, *(() if options.drugs else ("seed",))}
    if options.beams > 1 or options.dynatemp:
        idle.add("temperature")
    if options.beams == 1:
        idle |= {"length_penalty", "length_norm", "beam_stop"}
    if options.mirostat:
        idle.add("top_k")
    return ", ".join(
        f"{name}={_brief(value)}"
        for name, field in FIELDS.items()
        if name not in idle
        and ((value := getattr(options, name)) != field.default or name in always)
    )


def _brief(value: object) -> str:
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, tuple):
        return f"[{listed(map(_brief, value))}]"
    return shown(value)
