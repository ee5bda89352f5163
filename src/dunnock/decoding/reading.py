"""From new tokens to the text that the caller gets."""

import copy
from collections.abc import Sequence

from dunnock.decoding.speaker import Task
from dunnock.text import StopStrings, Tokenizer


class Reading:
    """Gives whole characters, without what healing spelled again, and up to a stop string."""

    def __init__(self, tokenizer: Tokenizer, task: Task) -> None:
        self._stream = tokenizer.stream(task.prompt)
        self._stops = StopStrings(task.options.stop) if task.options.stop else None
        self._repeated = len(copy.copy(self._stream).push(task.healed)) if task.healed else 0
        self.stopped = False

    def push(self, tokens: Sequence[int]) -> str:
        return self._passed(self._stream.push(tokens))

    def finish(self) -> str:
        """Whatever was held back."""
        text = "" if self.stopped else self._passed(self._stream.finish())
        return text + self._stops.finish() if self._stops else text

    def copy(self) -> "Reading":
        twin = copy.copy(self)
        twin._stream, twin._stops = copy.copy(self._stream), copy.copy(self._stops)
        return twin

    def _passed(self, text: str) -> str:
        if self._repeated:
            text, self._repeated = text[self._repeated :], max(self._repeated - len(text), 0)
        if self._stops:
            text = self._stops.push(text)
            self.stopped = self._stops.stopped
        return text
