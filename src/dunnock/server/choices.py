"""One choice of an answer, in the shape of either route, piece by piece."""

import dataclasses
import math
from typing import Any

from dunnock.server.work import Echo
from dunnock.tools.desk import Contender, Piece, Step, Task, Tokenizer, TokenLogprob

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, as JSON has no infinity


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def _name(spelling: bytes) -> str:
    """Parts of characters are written as OpenAI writes them, which keeps them apart as keys."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Choice:
    def __init__(self, tokenizer: Tokenizer, task: Task, index: int) -> None:
        self._tokenizer, self._task, self._index = tokenizer, task, index

    def _shared(self, piece: Piece) -> Json:
        """The fields of both routes, with Dunnock's own."""
        fields: Json = {"index": self._index, "finish_reason": None}
        if piece.steps is not None:
            fields["steps"] = [self._step(step) for step in piece.steps]
        if completion := piece.completion:
            fields["finish_reason"] = "stop" if completion.finish_reason == "stop" else "length"
            fields["seed"] = completion.seed
            fields["timing"] = dataclasses.asdict(completion.timing)
            if piece.steps is not None:
                fields["prompt_tokens"] = completion.prompt_tokens
        return fields

    def _step(self, step: Step) -> Json:
        return {
            "chosen": self._contender(step.chosen),
            "alternatives": [self._contender(each) for each in step.alternatives],
            "stages": [stage._asdict() for stage in step.stages],
        }

    def _contender(self, contender: Contender) -> Json:
        spelling = list(self._tokenizer.bytes_of(contender.token))
        return contender._asdict() | {"bytes": spelling, "logprob": _finite(contender.logprob)}


class ChatChoice(Choice):
    def opening(self) -> Json:
        delta = {"role": "assistant", "content": "", "refusal": None}
        return {"index": self._index, "finish_reason": None, "delta": delta, "logprobs": None}

    def part(self, piece: Piece) -> Json:
        delta = {"content": piece.text} if piece.text or piece.tokens else {}
        logprobs = self._logprobs(piece.logprobs) if piece.tokens else None
        return self._shared(piece) | {"delta": delta, "logprobs": logprobs}

    def whole(self, piece: Piece) -> Json:
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        return self._shared(piece) | {
            "message": message,
            "logprobs": self._logprobs(piece.logprobs),
        }

    def _logprobs(self, entries: list[TokenLogprob] | None) -> Json | None:
        if entries is None:
            return None
        content = [
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*other) for other in entry.alternatives]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer.bytes_of(token)
        return {"token": _name(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}


class TextChoice(Choice):
    """Offsets count characters from the start of the prompt as it was sent, echoed or not."""

    def __init__(self, tokenizer: Tokenizer, task: Task, index: int, echo: Echo | None) -> None:
        super().__init__(tokenizer, task, index)
        self._echo = echo
        self._owes_the_prompt = echo is not None
        if task.options.logprobs is not None:
            self._stream = tokenizer.stream(task.prompt)
            healed = tokenizer.stream(task.prompt).push(task.healed)
            self._offset = len(task.text()) - len(healed)

    def part(self, piece: Piece) -> Json:
        text, logprobs = piece.text, None
        if piece.logprobs is not None:
            logprobs = self._logprobs(piece, piece.logprobs)
        if self._owes_the_prompt:
            text, self._owes_the_prompt = self._task.text() + text, False
        return self._shared(piece) | {"text": text, "logprobs": logprobs}

    whole = part

    def _logprobs(self, piece: Piece, entries: list[TokenLogprob]) -> Json:
        # A scorer asks for one new token and drops the last entry, so there must always be one.
        if self._echo and piece.stop_logprob:
            entries = [*entries, piece.stop_logprob]
        offsets = []
        for entry in entries:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._stream.push([entry.token]))
        first = []  # nothing predicts it
        if self._owes_the_prompt and self._echo:
            first, entries = self._task.prompt[:1], [*self._echo.logprobs, *entries]
            offsets = self._echo.offsets + offsets
        tokens = [*first, *(entry.token for entry in entries)]
        return {
            "tokens": [_name(self._tokenizer.bytes_of(token)) for token in tokens],
            "token_logprobs": [None] * len(first) + [_finite(each.logprob) for each in entries],
            "top_logprobs": [None] * len(first) + [self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """The token itself is always there. Of two that are spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.alternatives, (entry.token, entry.logprob)):
            top.setdefault(_name(self._tokenizer.bytes_of(token)), _finite(logprob))
        return top
