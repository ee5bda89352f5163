"""Templates: text around `{prompt}`, in which special tokens are recognised."""

import copy
import itertools
import re
from collections.abc import Sequence

from dunnock.errors import DunnockError, shown
from dunnock.text.tokenizer import Tokenizer, check_prompt

PROMPT = "{prompt}"
_ID = re.compile(r"\{id:([0-9]{1,18})\}")


class Template:
    def __init__(self, text: str, tokenizer: Tokenizer, vocabulary: int) -> None:
        if PROMPT not in text:
            raise DunnockError(
                f"The template {shown(text)} has no {PROMPT}, so the prompt would be lost. "
                "Write it where the prompt belongs."
            )
        self._tokenizer = tokenizer
        self._parts: list[int | str] = []  # special tokens, and the text between them
        names = sorted(filter(None, tokenizer.specials), key=len, reverse=True)
        marks = "|".join([re.escape(PROMPT), r"\{id:[^}]*\}", *map(re.escape, names)])
        for part in filter(None, re.split(f"({marks})", text)):
            if part.startswith("{id:"):
                if not (number := _ID.fullmatch(part)) or int(number[1]) >= vocabulary:
                    raise DunnockError(
                        f"The template has {shown(part)}, but ids run from 0 to {vocabulary - 1}."
                    )
                self._parts.append(int(number[1]))
            else:
                self._parts.append(tokenizer.specials.get(part, part))

    @property
    def opening(self) -> list[int]:
        """The special tokens before any text."""
        return [
            int(n) for n in itertools.takewhile(lambda part: isinstance(part, int), self._parts)
        ]

    @property
    def closing(self) -> list[int]:
        """The special tokens after all text."""
        last = itertools.takewhile(lambda part: isinstance(part, int), reversed(self._parts))
        return [int(n) for n in last][::-1]

    @property
    def is_continuation(self) -> bool:
        """Whether the model simply carries on from the prompt."""
        return list(itertools.dropwhile(lambda part: isinstance(part, int), self._parts)) == [
            PROMPT
        ]

    @staticmethod
    def encode_in_turn(templates: Sequence["Template"], prompts: Sequence[str]) -> list[int]:
        """As one text. Each template ends in its place for a prompt."""
        joined, pairs = copy.copy(templates[0]), zip(templates, prompts, strict=True)
        joined._parts = [
            x for each, prompt in pairs for x in (*each._parts[:-1], prompt) if x != ""
        ]
        return joined.encode(PROMPT)  # so a prompt that reads "{prompt}" stays as it is

    def encode(self, prompt: str) -> list[int]:
        """The prompt joins the text on either side before encoding, as it would in training."""
        check_prompt(prompt)
        tokenizer, read = self._tokenizer, 0
        ids: list[int] = []
        for is_text, group in itertools.groupby(self._parts, lambda part: isinstance(part, str)):
            read += len(parts := list(group))
            if not is_text:
                ids += map(int, parts)
                continue
            text = "".join(prompt if part == PROMPT else str(part) for part in parts)
            # What a tokenizer adds by itself was never in the text, so it takes no space from it.
            opening, rest = not ids or ids == tokenizer.added_before, self._parts[read:]
            before = None if opening else ids[-1]
            after = int(rest[0]) if rest and rest != tokenizer.added_after else None
            ids += tokenizer.encode_part(tokenizer.between(before, text, after), first=opening)
        return ids


def around_prompt(before: Sequence[int], after: Sequence[int], tokenizer: Tokenizer) -> str:
    """The template that puts these tokens around the prompt."""
    names = {token: name for name, token in tokenizer.specials.items()}
    start, end = ("".join(names.get(n, f"{{id:{n}}}") for n in ids) for ids in (before, after))
    return start + PROMPT + end
