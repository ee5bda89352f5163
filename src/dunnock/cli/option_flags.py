"""One flag per option, derived from the `Options` dataclass."""

import argparse
import contextlib
import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

from dunnock.options import (
    FIELDS,
    Flag,
    Integer,
    Kind,
    Number,
    Options,
    Several,
    Token,
    checked_options,
)

_OTHER_SPELLINGS = {
    "max_tokens": ["-n"],
    "temperature": ["-t"],
    "top_k": ["-k"],
    "repetition_penalty": ["-r"],
    "samples": ["-s", "--num-samples"],
}


def _token(text: str) -> int | str:
    return int(text) if text.isascii() and text.isdigit() else text


def converter(kind: Kind) -> Callable[[str], object]:
    """From a flag's text to a value of its type. Ranges are checked where Python's values are."""
    if isinstance(kind, Several):
        return converter(kind.each)
    converters: dict[type, Callable[[str], object]] = {Integer: int, Number: float, Token: _token}
    return converters.get(type(kind), str)


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options", "A model's own defaults replace those shown.")
    for name, field in FIELDS.items():
        kind, meaning = field.metadata["kind"], field.metadata["meaning"]
        flags = sorted([f"--{name.replace('_', '-')}", *_OTHER_SPELLINGS.get(name, [])], key=len)
        settings: dict[str, Any] = {"type": converter(kind), "metavar": _placeholder(kind)}
        if isinstance(kind, Flag):
            settings = {"action": "store_true"}
        elif isinstance(kind, Several):
            settings["action"] = "append"
            meaning += " Repeatable."
        elif field.default is not None:
            meaning += f" Default: {field.default}."
        group.add_argument(*flags, dest=name, default=None, help=meaning, **settings)


def _placeholder(kind: Kind) -> str:
    if isinstance(kind, Several):
        return _placeholder(kind.each)
    return {Integer: "N", Number: "X", Token: "TOKEN"}.get(type(kind), "TEXT")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}


def parse_option(text: str) -> tuple[str, object]:
    """NAME VALUE or NAME=VALUE, as typed after /set. With no value, the option is unset."""
    spelling, _, value = re.sub(r"^(\S+?)(\s*=\s*|\s+)", r"\1=", text.strip()).partition("=")
    short = {flag: name for name, flags in _OTHER_SPELLINGS.items() for flag in flags}
    name = short.get(spelling, spelling.lstrip("-").replace("-", "_"))
    checked_options({name: None})
    if not value:
        return name, None
    kind = FIELDS[name].metadata["kind"]
    parsed: object = value
    with contextlib.suppress(ValueError):  # the check below says what the option takes
        if isinstance(kind, Flag) or value[0] in '"[':
            parsed = json.loads(value.lower() if isinstance(kind, Flag) else value)
        else:
            parsed = converter(kind)(value)
    return name, checked_options({name: parsed})[name]


def in_force(options: Options) -> str:
    """The options that have an effect, in one line."""
    always = {"max_tokens", "temperature", "top_k"}
    idle = {"top_k", "top_p", "min_p", "seed"} if options.temperature == 0 else set()
    return ", ".join(
        f"{name}={list(value) if isinstance(value, tuple) else value!r}"
        for name, value in dataclasses.asdict(options).items()
        if name not in idle and (name in always or value != FIELDS[name].default)
    )
