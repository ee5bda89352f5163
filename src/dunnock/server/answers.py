"""A request's answer as bytes: one JSON object, or server-sent events."""

import json
import time
import uuid
from collections.abc import Iterable

from dunnock.server.choices import ChatChoice, Json, TextChoice
from dunnock.server.work import Work
from dunnock.tools.desk import Piece, Tokenizer

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class Answer:
    def __init__(self, work: Work, tokenizer: Tokenizer, name: str) -> None:
        self.work = work
        self._tokenizer = tokenizer
        self._choices: dict[int, ChatChoice | TextChoice] = {}
        ask = work.ask
        kind = "chat.completion" + ".chunk" * ask.stream if ask.is_chat else "text_completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if ask.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }
        if ask.include_usage:
            self._head["usage"] = None

    def whole(self) -> bytes:
        choices = [self._choice(index).whole(piece) for index, piece in self.work.wholes()]
        return self._object(choices, usage=self._usage())

    def fresh_events(self) -> bytes:
        return self._events(self.work.fresh())

    def ranked_events(self) -> bytes:
        return self._events(self.work.wholes())

    def last_events(self) -> bytes:
        wanted = self.work.ask.include_usage
        return (event(self._object([], usage=self._usage())) if wanted else b"") + event(b"[DONE]")

    def _events(self, pieces: Iterable[tuple[int, Piece]]) -> bytes:
        parts = []
        for index, piece in pieces:
            is_first, choice = index not in self._choices, self._choice(index)
            if is_first and isinstance(choice, ChatChoice):
                parts.append(choice.opening())
            parts.append(choice.part(piece))
        return b"".join([event(self._object([part])) for part in parts])

    def _object(self, choices: list[Json], **more: Json) -> bytes:
        return _encode({**self._head, "choices": choices, **more}).encode()

    def _usage(self) -> Json:
        fed, made = self.work.prompt_tokens, self.work.completion_tokens
        return {"prompt_tokens": fed, "completion_tokens": made, "total_tokens": fed + made}

    def _choice(self, index: int) -> ChatChoice | TextChoice:
        if index not in self._choices:
            work, prompt = self.work, index // self.work.per_prompt
            task = work.tasks[prompt]
            if work.ask.is_chat:
                self._choices[index] = ChatChoice(self._tokenizer, task, index)
            else:
                echo = work.echoes[prompt] if work.echoes else None
                self._choices[index] = TextChoice(self._tokenizer, task, index, echo)
        return self._choices[index]
