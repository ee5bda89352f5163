"""Conversations as token ids. In every format, what a message says is only ever text."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from dunnock.errors import DunnockError, shown
from dunnock.text.tokenizer import Tokenizer, check_prompt

Message = Mapping[str, Any]
_NANOCHAT_TOKENS = ("bos", "user_start", "user_end", "assistant_start", "assistant_end")


class ChatFormat(Protocol):
    @property
    def stop(self) -> tuple[str, ...]:
        """What ends a reply, besides the model's own stop tokens."""

    @property
    def stop_tokens(self) -> tuple[int, ...]: ...
    @property
    def notice(self) -> str | None: ...
    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The conversation, up to where the assistant's reply begins."""


def chat_format(tokenizer: Tokenizer, opening: Sequence[int]) -> ChatFormat:
    """`opening` is what the model expects before any text."""
    if tokenizer.chat_template:
        from dunnock.text.chat_template import TemplateChat

        return TemplateChat(tokenizer, tokenizer.chat_template)
    if all(f"<|{name}|>" in tokenizer.specials for name in _NANOCHAT_TOKENS):
        return _Nanochat(tokenizer)
    return _Plain(tokenizer, opening)


def checked_messages(messages: object) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise DunnockError(
            'A chat is a list of messages, such as [{"role": "user", "content": "Hi"}], not '
            f"{shown(messages)}."
        )
    for number, message in enumerate(messages):
        keys = ("role", "content")
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(k), str) for k in keys
        ):
            raise DunnockError(f"Message {number} needs a role and a content, both text.")
    check_prompt(*(message["role"] + message["content"] for message in messages))
    return list(messages)


class _Nanochat:
    stop = ()
    notice = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {name: tokenizer.specials[f"<|{name}|>"] for name in _NANOCHAT_TOKENS}
        self.stop_tokens = (self._ids["assistant_end"], self._ids["bos"])

    def encode(self, messages: Sequence[Message]) -> list[int]:
        roles, texts = ([message[key] for message in messages] for key in ("role", "content"))
        if roles[:2] == ["system", "user"]:  # it has no system turn of its own
            roles, texts = roles[1:], ["\n\n".join(texts[:2]), *texts[2:]]
        if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
            raise DunnockError(
                "In nanochat's format, after any system message, user and assistant take turns, "
                "and the user speaks first and last."
            )
        ids = [self._ids["bos"]]
        for role, text in zip(roles, texts, strict=True):
            ids += [
                self._ids[f"{role}_start"],
                *self._tokenizer.encode(text),
                self._ids[f"{role}_end"],
            ]
        return [*ids, self._ids["assistant_start"]]


class _Plain:
    stop = ("\nUser:", "\nAssistant:")
    stop_tokens = ()
    notice = (
        "This model has no chat template, so the conversation is written as lines that start with "
        "'User: ' and 'Assistant: '."
    )

    def __init__(self, tokenizer: Tokenizer, opening: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._opening = opening

    def encode(self, messages: Sequence[Message]) -> list[int]:
        # A reply comes with its own space after the colon.
        lines = [f"{m['role'].capitalize()}: {m['content'].removeprefix(' ')}\n" for m in messages]
        return [*self._opening, *self._tokenizer.encode("".join(lines) + "Assistant:")]
