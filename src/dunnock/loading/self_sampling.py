"""Texts that a model writes itself, so that calibration needs no data."""

import dataclasses
import random
from collections.abc import Callable
from typing import NamedTuple

from dunnock.decoding.request import Request, submit
from dunnock.decoding.speaker import Speaker
from dunnock.loading.identity import Identity
from dunnock.text import Template
from dunnock.text.template import PROMPT

_BATCH = 16
_LONGEST_QUESTION = 24


class Text(NamedTuple):
    ids: list[int]
    two_way: int  # how many of the first all see each other


@dataclasses.dataclass(frozen=True)
class Manner:
    """All that shapes a model's texts, beside its plan."""

    context: int
    vocabulary: int
    start_token: int | None
    opening: list[int]
    closing: list[int]
    stop_tokens: tuple[int | str, ...]
    two_way: bool

    @classmethod
    def of(cls, identity: Identity) -> "Manner":
        defaults, tokenizer = identity.info.defaults, identity.tokenizer
        template = Template(defaults.get("template") or PROMPT, tokenizer, identity.rows)
        return cls(
            identity.info.context,
            min(identity.rows, tokenizer.size),
            identity.start_token,
            template.opening,
            template.closing,
            tuple(defaults.get("stop_tokens", ())),
            identity.two_way,
        )

    def prompt(self, number: int, generator: random.Random) -> list[int]:
        """From its start token alone, a tuned model would write on few subjects."""

        def drawn(limit: int) -> int:
            return int(generator.random() * limit)  # which no release of Python changes

        if self.two_way or (self.closing and number % 2):
            # Such a model may have learnt only to answer, so its question is made up.
            length = 1 + drawn(min(_LONGEST_QUESTION, self.context // 2))
            ids = [*self.opening, *(drawn(self.vocabulary) for _ in range(length)), *self.closing]
        elif number % 4 or self.start_token is None:
            ids = [*self.opening, drawn(self.vocabulary)]
        else:
            ids = self.opening or [self.start_token]
        return ids[: self.context]


def sampled(
    speaker: Speaker,
    manner: Manner,
    tokens: int,
    longest: int,
    seed: int,
    report: Callable[[int], None],
) -> list[Text]:
    """Texts with at least that many tokens in all. `report` hears the count so far.

    Half of them run on past their stop tokens, so that late positions are seen too.
    """
    speaker = dataclasses.replace(speaker, defaults={})
    generator = random.Random(seed)
    texts: list[Text] = []
    count = 0
    while count < tokens:
        length = min(longest, manner.context, max((tokens - count) // _BATCH, longest // 8))
        requests = []
        for number in range(_BATCH):
            prompt = manner.prompt(number, generator)
            options = {
                "max_tokens": max(length - len(prompt), 0),
                "seed": int(generator.random() * 2**32),
                "temperature": 1,
                "top_k": 0,
                "overflow": "stop",
                "stop_tokens": manner.stop_tokens if number < _BATCH // 2 else (),
            }
            (task,) = speaker.tasks([prompt], options)
            requests.append(submit(Request(speaker, task, streamed=True)))
        for written, _ in enumerate(requests[-1]):  # they advance in step
            report(min(count + written * _BATCH, tokens))
        for request in requests:
            done = request.result()
            ids = done.prompt_tokens + done.tokens
            texts.append(Text(ids, len(done.prompt_tokens) * manner.two_way))
            count += len(ids)
    return texts
