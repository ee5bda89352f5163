"""The answers so far, one line of JSON each. Whatever was cut short is dropped and done again."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from dunnock.tools.batch.asking import Answer

_SECONDS_BETWEEN_SYNCS = 5.0  # the most that a power cut loses; a killed process loses nothing
_ROW = "row"


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Answer]:
        return (answer for answer, _ in self._sound_lines())

    def extend(self, answers: Iterable[Answer]) -> None:
        count = length = 0
        for _, size in self._sound_lines():
            count, length = count + 1, length + size
        with self.path.open("ab") as file:
            file.truncate(length)
            due = time.monotonic() + _SECONDS_BETWEEN_SYNCS
            for row, answer in enumerate(answers, count):
                line = json.dumps({_ROW: row, **answer}, ensure_ascii=False) + "\n"
                file.write(line.encode(errors="backslashreplace"))
                file.flush()
                if time.monotonic() > due:
                    os.fsync(file.fileno())
                    due = time.monotonic() + _SECONDS_BETWEEN_SYNCS

    def _sound_lines(self) -> Iterator[tuple[Answer, int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for row, line in enumerate(file):
                try:
                    answer = json.loads(line.decode())
                except ValueError:
                    return
                is_whole = line.endswith(b"\n") and isinstance(answer, dict)
                if not is_whole or answer.pop(_ROW, None) != row:
                    return
                yield answer, len(line)
