"""Hugging Face chat templates: Jinja, in its sandbox, set up as transformers sets it up."""

import datetime
import json
import re
import time
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from dunnock.errors import DunnockError
from dunnock.text.chat import Message
from dunnock.text.tokenizer import Tokenizer

_MOST_CHARACTERS = 1 << 25
_MOST_SECONDS = 5
# Unicode sets these aside for programs' own use, so a text hardly ever has one, let alone all.
_MARKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from Python, but not from time and memory."""

    intercepted_binops = frozenset(["*", "**", "+"])
    deadline = float("inf")

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        left_size, right_size = (len(x) if isinstance(x, Sized) else abs(x) for x in (left, right))
        size = left_size + right_size if operator == "+" else left_size * right_size
        self.check(size if operator != "**" or right_size <= 64 else float("inf"))
        return super().call_binop(context, operator, left, right)

    def call(__self, __context: Any, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        __self.check(0)
        return super().call(__context, __obj, *args, **kwargs)

    def check(self, size: float) -> None:
        if size > _MOST_CHARACTERS or time.monotonic() > self.deadline:
            raise jinja2.TemplateError("it needs too much time or memory")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **settings: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


class TemplateChat:
    stop = ()
    notice = None

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens = () if tokenizer.end_token is None else (tokenizer.end_token,)
        # These tags only mark the assistant's part for training.
        self._source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
        )
        names = sorted(filter(None, tokenizer.specials), key=len, reverse=True)
        self._specials = "|".join(map(re.escape, names)) or "(?!)"

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """A mark inside each special name in a message hides it while the result is split."""
        everything = json.dumps(messages, ensure_ascii=False, default=str)
        if (mark := next((each for each in _MARKS if each not in everything), None)) is None:
            raise DunnockError("The messages hold Unicode noncharacters. Remove those.")
        rendered = self._render(self._hidden(messages, mark))
        tokenizer, parts = self._tokenizer, re.split(f"({self._specials})", rendered)
        specials = [tokenizer.specials[name] for name in parts[1::2]]
        ids: list[int] = []
        texts = zip([None, *specials], parts[::2], [*specials, None], strict=True)
        for before, text, after in texts:
            text = tokenizer.between(before, text, after).replace(mark, "")
            ids += tokenizer.encode_part(text, first=before is None)
            ids += [] if after is None else [after]
        return ids

    def _hidden(self, value: Any, mark: str) -> Any:
        if isinstance(value, str):
            return re.sub(f"(?={self._specials})(.)", rf"\1{mark}", value, flags=re.DOTALL)
        if isinstance(value, Mapping):
            return {self._hidden(k, mark): self._hidden(v, mark) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(each, mark) for each in value]
        return value

    def _render(self, messages: list[Message]) -> str:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.deadline = time.monotonic() + _MOST_SECONDS
        variables = {
            **self._tokenizer.token_names,
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern),
        }
        parts, size = [], 0
        try:
            for part in sandbox.from_string(self._source).generate(variables):
                parts.append(part)
                sandbox.check(size := size + len(part))
        except Exception as error:  # a template is a program, and can fail in any way
            raise DunnockError(
                f"The model's chat template failed on these messages: {error}. Change them, or "
                "write the prompt yourself with a template option."
            ) from error
        return "".join(parts)
