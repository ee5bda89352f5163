"""A model as a server sees it: jobs are made in any thread, and one other thread runs them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.decoding.results import Contender, Step, TokenLogprob
from dunnock.decoding.sampler import UnsoundError
from dunnock.decoding.scoring import prompt_scoring
from dunnock.decoding.speaker import Prompt, Task
from dunnock.decoding.watching import News, Piece, Watched
from dunnock.engine import Job
from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.options import FIELDS, TRUNCATIONS, Options, is_on, resolve
from dunnock.text import Template, Tokenizer
from dunnock.text.chat import ChatFormat, chat_format
from dunnock.text.streams import shared_length
from dunnock.text.template import PROMPT
from dunnock.text.tokenizer import PieceTokenizer

# All that the server needs from below the public model.
__all__ = ["Contender", "Desk", "Job", "News", "Piece", "Step", "Task", "TokenLogprob"]
__all__ += ["Tokenizer", "UnsoundError"]

_ANY_LENGTH = {"overflow": "slide"}


class Desk:
    """`defaults` join the model's own, and give way to a request as those do."""

    def __init__(self, model: Model, defaults: Mapping[str, object]) -> None:
        speaker = model._speaker
        speaker.tasks([], defaults)  # a fault in them shows now, and a draft model is loaded
        resolved = resolve(defaults, speaker.defaults)
        # Beams turn these off, but a request that asks for a draw needs them back.
        idle = {"temperature", *TRUNCATIONS} - defaults.keys() if resolved.beams > 1 else set()
        joined = {
            name: value
            for name, field in FIELDS.items()
            if name not in idle and (value := getattr(resolved, name)) != field.default
        } | {name: value for name, value in speaker.defaults.items() if name in idle}
        self._draft = joined.pop("draft", None)
        self._speaker = dataclasses.replace(speaker, defaults=joined)
        self.defaults = defaults
        self.scheduler = speaker.scheduler
        self.tokenizer = speaker.tokenizer
        self.context = speaker.context

    @functools.cached_property
    def template(self) -> Template:
        """That of a request which names none."""
        return self._speaker.template(self.options({}))

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        """Its note is not logged here, but when someone chats."""
        return chat_format(self.tokenizer, self.template.opening)

    def options(self, given: Mapping[str, object]) -> Options:
        return resolve(self._drafted(given), self._speaker.defaults)

    def tasks(self, prompts: Sequence[Prompt], given: Mapping[str, object]) -> list[Task]:
        """Here and in a chat, the prompt's length is left for the caller to check."""
        tasks = self._speaker.tasks(prompts, {**self._drafted(given), **_ANY_LENGTH})
        return self._with_overflow(tasks, given)

    def chat_task(self, messages: object, given: Mapping[str, object]) -> Task:
        task = self._speaker.chat_task(messages, {**self._drafted(given), **_ANY_LENGTH})
        return self._with_overflow([task], given)[0]

    def begun_with(self, task: Task, start: object) -> Task:
        return self._speaker.begun_with(task, start)

    def request(self, task: Task, news: News | None, number: int) -> Watched:
        return Watched(self._speaker, task, news, number)

    def scoring(self, task: Task) -> tuple[Job, list[TokenLogprob]]:
        return prompt_scoring(self._speaker, task.prompt, task.options.logprobs or 0)

    def offsets(self, prompt: Prompt, task: Task) -> list[int]:
        """Where each token that is fed begins in the prompt's text. A template's take no room."""
        texts, text = self._texts(task.prompt), task.text()
        fed, start = "".join(texts), 0
        if isinstance(prompt, str):
            before = (task.options.template or "").partition(PROMPT)[0]
            with contextlib.suppress(DunnockError):  # it may end in half a word, which has no token
                opening = Template(before + PROMPT, self.tokenizer, self._speaker.rows).encode("")
                start = shared_length("".join(self._texts(opening)), fed)
        start = max(start, fed.find(text, start))  # a decoder may put a space before it
        places = itertools.accumulate(map(len, texts[:-1]), initial=-start)
        return [min(max(place, 0), len(text)) for place in places]

    def _texts(self, tokens: list[int]) -> list[str]:
        """What each adds to the text of those before it."""
        tokenizer = self.tokenizer
        # A tokenizer's own stream is for answers, and the regex model's omits a prompt's tokens.
        if isinstance(tokenizer, PieceTokenizer):
            stream = PieceTokenizer.stream(tokenizer)
        else:
            stream = tokenizer.stream()
        return [stream.push([token] if token < tokenizer.size else []) for token in tokens]

    def _with_overflow(self, tasks: list[Task], given: Mapping[str, object]) -> list[Task]:
        options = dataclasses.replace(tasks[0].options, overflow=self.options(given).overflow)
        return [dataclasses.replace(task, options=options) for task in tasks]

    def _drafted(self, given: Mapping[str, Any]) -> Mapping[str, object]:
        """A draft only saves time, so the default one serves just the requests that can use it."""
        if self._draft is None or given.get("draft") is not None:
            return given
        if any(is_on(name, given[name]) for name in ("beams", "drugs") if name in given):
            return given
        return {**given, "draft": self._draft}
