"""What runs in Ray's actors."""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from dunnock.errors import DunnockError, listed
from dunnock.notices import logger
from dunnock.tools.batch.asking import Answer, Asking
from dunnock.tools.batch.identity import Identity, identity_of
from dunnock.tools.batch.repeats import each_note_once
from dunnock.tools.batch.sliding import Question, answers_to


@dataclass(frozen=True)
class Orders:
    ask: Callable[[], Asking]  # loads the model
    identity: Identity
    seed: int
    folder: str  # the command's, from which its paths start
    environment: dict[str, str]
    most_tries: int


class Tries:
    """Ray Data tries a block again for ever, even if it is what kills each worker."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def another(self, block: int) -> int:
        self._counts[block] += 1
        return self._counts[block]


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Worker:
    """One model. What stops it goes back as data, so that Ray does not wrap it in a traceback."""

    def __init__(self, orders: Orders, tries: Any) -> None:
        self._orders, self._tries = orders, tries
        self._asking: Asking | None = None
        self._notes = _Notes()

    def __call__(self, batch: Any) -> dict[str, list[object]]:
        items = [self._reply(item["block"], item["questions"]) for item in batch.to_pylist()]
        return {name: [item[name] for item in items] for name in items[0]}

    def _reply(self, block: int, text: str) -> dict[str, object]:
        answers, failure = [], ""
        self._notes.messages.clear()
        try:
            answers = self._answers(block, [Question(*each) for each in json.loads(text)])
        except DunnockError as error:
            failure = f"On the Ray worker at {ray.util.get_node_ip_address()}: {error}"
        reply = {"answers": answers, "notes": self._notes.messages, "failure": failure}
        return {"block": block, "reply": json.dumps(reply)}

    def _answers(self, block: int, questions: list[Question]) -> list[Answer]:
        if ray.get(self._tries.another.remote(block)) > (most := self._orders.most_tries):
            raise DunnockError(
                f"{most} workers in turn died on the block of rows that starts at "
                f"{questions[0].place.lower()}. If memory is short, lower --workers or --cache-mb. "
                "The same command goes on from the answers so far, with or without --ray."
            )
        # Loading waits until now, so that a death while loading counts as a try too.
        self._asking = self._asking or self._loaded()
        with each_note_once():
            return list(answers_to(questions, self._asking, self._orders.seed))

    def _loaded(self) -> Asking:
        orders, wanted = self._orders, self._orders.identity
        os.environ.update(orders.environment)
        with contextlib.suppress(OSError):  # a hub name or a whole path needs no such folder
            os.chdir(orders.folder)
        try:
            asking = orders.ask()
            own = identity_of(asking, wanted.parts["input"])
            if own.arithmetic != wanted.arithmetic:
                raise DunnockError(f"It runs {own.arithmetic}, and not {wanted.arithmetic}.")
            if differences := own.differences(wanted):
                raise DunnockError(f"It differs from this machine in its {listed(differences)}.")
        except DunnockError as error:
            raise DunnockError(
                f"{error} Every node needs the same Dunnock, and the same files at the same "
                "paths. If their CPUs differ, set DUNNOCK_ISA to a set that all of them have."
            ) from error
        logger.addHandler(self._notes)  # the command has given those of loading itself
        return asking
