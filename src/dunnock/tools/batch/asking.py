"""How a job puts a row to its model, and what it keeps of the reply."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.decoding.request import Request
from dunnock.decoding.speaker import Task
from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.options import Options, resolve
from dunnock.text import Template
from dunnock.text.template import PROMPT
from dunnock.tools.batch.prompts import Pattern, Prompts
from dunnock.tools.rows import as_data

ANSWER, FINISH_REASON, ERROR = TEXTS = ("answer", "finish_reason", "error")

Answer = dict[str, Any]  # by column, in JSON's types; a column that is left out is null


@dataclass(frozen=True)
class Asking:
    model: Model
    prompts: Prompts
    options: Mapping[str, Any]  # as the user gave them, but for the template
    functions: Mapping[str, Sequence[str]]  # of the options that are code: each file.py:function
    chat: bool = False
    system: str | None = None
    show: int | None = None

    @functools.cached_property
    def resolved(self) -> Options:
        return resolve(self.options, self.model.info.defaults)

    @property
    def cuts_prompts(self) -> bool:
        """Nobody would see a note about one row in thousands, so that has to be asked for."""
        return self.options.get("overflow") in ("slide", "crop")

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        options = self.resolved
        extras = {
            "candidates": self.show is not None or (options.samples > 1 and options.rank is None),
            "logprobs": options.logprobs is not None,
            "steps": options.explain,
        }
        return (*TEXTS, *(name for name, is_wanted in extras.items() if is_wanted))

    def check(self) -> None:
        """A bad option or template is no fault of any row."""
        _ = self._task_maker, self.prompts.template and self._pieces
        if self.chat:
            self._task(["?"])

    @functools.cached_property
    def _task_maker(self) -> Callable[[Any], Task]:
        speaker = self.model._speaker
        return (speaker.chat_task_maker if self.chat else speaker.task_maker)(self.options)

    def _task(self, cells: Sequence[str]) -> Task:
        if not (pattern := self.prompts.template):
            (text,) = cells
            return self._task_maker(self._messages(text) if self.chat else text)
        task = self._task_maker(self._encoded(cells))
        return dataclasses.replace(task, text=functools.partial(_request_text, pattern, cells))

    def request(self, cells: Sequence[str], seed: int) -> Request:
        task = self._task(cells)
        length, context = len(task.prompt) + len(task.healed), self.model.info.context
        if length > context and not self.cuts_prompts:
            raise DunnockError(
                f"The prompt has {length} tokens, and the context is {context}. Shorten it, or let "
                "it lose its start with --overflow slide or crop."
            )
        return Request(self.model._speaker, dataclasses.replace(task, seed=seed), streamed=False)

    def answer(self, request: Request) -> Answer:
        best = request.result()
        answer: Answer = {ANSWER: best.text, FINISH_REASON: best.finish_reason}
        if "candidates" in self.columns:
            found = request.candidates()
            if self.show and self.resolved.beams == 1 and self.resolved.rank is None:
                found.sort(key=lambda each: -each.score)
            answer["candidates"] = [
                {"text": each.text, "score": as_data(each.score)} for each in found[: self.show]
            ]
        for name in ("logprobs", "steps"):
            if name in self.columns:
                answer[name] = as_data(getattr(best, name))
        return answer

    def _messages(self, text: str) -> list[dict[str, str]]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, {"role": "user", "content": text}]

    @functools.cached_property
    def _pieces(self) -> list[Template]:
        """Each text of the user's template, followed by a place for one cell."""
        assert self.prompts.template
        speaker = self.model._speaker
        texts = self.prompts.template.texts
        return [Template(text + PROMPT, speaker.tokenizer, speaker.rows) for text in texts]

    def _encoded(self, cells: Sequence[str]) -> list[int]:
        """Cells join the template only after its special tokens have been found."""
        return Template.encode_in_turn(self._pieces, [*cells, ""])


def _request_text(template: Pattern, cells: Sequence[str]) -> str:
    """What a ranking takes for the prompt."""
    return cells[template.fields.index(None)] if None in template.fields else " ".join(cells)
