"""A shell command that gives the same text as one of the playground's requests."""

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.options import FIELDS, Pair, Several, Token, resolve
from dunnock.server.fields import Ask
from dunnock.tools.desk import Desk

_FROM_FILES = ("grammar", "json_schema")
_NO_PART_OF_THE_TEXT = ("explain", "logprobs")
# A terminal may act on these when they are pasted, and no argument can hold a NUL.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class NoFlagError(Exception):
    """Its message is what the command line cannot do."""


@dataclasses.dataclass(frozen=True)
class Commands:
    model: Model
    desk: Desk
    model_words: Sequence[str]

    def dunnock(self, ask: Ask) -> str:
        """Raises `NoFlagError` rather than give a command whose text might differ."""
        if not self.model_words:
            raise NoFlagError("tell how this model was loaded")
        words = ["dunnock", "chat" if ask.is_chat else "run", *self.model_words]
        words += self._prompt_words(ask)
        opening = ""
        for name, value in self._options(ask).items():
            if name in _FROM_FILES:
                text = value if isinstance(value, str) else json.dumps(value)
                opening, value = f"printf %s {shlex.quote(text)} | ", "/dev/stdin"
            words += _option_words(name, value)
        if _CONTROL.search(command := opening + shlex.join(words)):
            raise NoFlagError("take control characters safely")
        return command

    def _prompt_words(self, ask: Ask) -> list[str]:
        if ask.prefill:
            raise NoFlagError("continue from a chosen token")
        if not ask.is_chat:
            if len(ask.prompts) != 1 or not isinstance(prompt := ask.prompts[0], str):
                raise NoFlagError("take several prompts, or token ids")
            return _flag("--prompt", prompt)
        roles = [message["role"] for message in ask.messages]
        if roles not in (["user"], ["system", "user"]):
            raise NoFlagError("take a conversation's earlier turns")
        if any("name" in message for message in ask.messages):
            raise NoFlagError("name who speaks")
        flags = {"system": "--system", "user": "--prompt"}
        return [w for each in ask.messages for w in _flag(flags[each["role"]], each["content"])]

    def _options(self, ask: Ask) -> dict[str, Any]:
        """The request's own, and those of the server's that have not given way to them."""
        given = {k: v for k, v in ask.options.items() if k not in _NO_PART_OF_THE_TEXT}
        wanted = dataclasses.replace(self.desk.options(given), draft=given.get("draft"))
        kept = {k: v for k, v in self.desk.defaults.items() if getattr(wanted, k) == v}
        if "draft" not in given:  # the server's only saves time, and may name a file
            kept.pop("draft_tokens", None)
            wanted = dataclasses.replace(wanted, draft_tokens=None)
        if ask.is_chat and wanted.samples > 1 and wanted.rank is None:
            raise NoFlagError("give several replies in a chat")
        try:
            is_same = resolve(kept | given, self.model.info.defaults) == wanted
        except DunnockError:
            is_same = False
        # As a server's defaults these join a chat's format, and as flags they would replace it.
        if not is_same or (ask.is_chat and kept.keys() & {"template", "stop_tokens"}):
            raise NoFlagError("combine these settings with the server's as the server does")
        return kept | given


def curl(url: str, fields: Mapping[str, object], *, with_key: bool) -> str:
    body = json.dumps(fields, ensure_ascii=False)
    body = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", body)
    key = ' -H "Authorization: Bearer $DUNNOCK_API_KEY"' if with_key else ""
    json_header = "-H 'Content-Type: application/json'"
    return f"curl -sS {shlex.quote(url)}{key} {json_header} -d {shlex.quote(body)}"


def _flag(flag: str, text: str) -> list[str]:
    if text == "--":  # argparse drops it
        raise NoFlagError('take "--" as a value')
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _option_words(name: str, value: Any) -> Iterator[str]:
    flag, field = f"--{name.replace('_', '-')}", FIELDS[name]
    kind = field.metadata["kind"]
    if isinstance(value, bool):
        yield from [flag] * value  # no model turns a flag on by default
    elif isinstance(kind, Several) and not value:
        if field.default == ():
            raise NoFlagError(f"empty {name}")
        yield f"--no-{flag[2:]}"
    elif isinstance(kind, Several):
        for each in value:
            if isinstance(kind.each, Token) and isinstance(each, str) and each.isdigit():
                raise NoFlagError("name a token by its digits")
            yield from _flag(flag, _text(kind.each, each))
    else:
        yield from _flag(flag, _text(kind, value))


def _text(kind: object, value: Any) -> str:
    if callable(value):
        raise NoFlagError("name the server's own functions")
    if isinstance(kind, Pair):
        return ",".join(map(_number_or_text, value))
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    return _number_or_text(value)


def _number_or_text(value: object) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
