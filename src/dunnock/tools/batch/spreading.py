"""Answering on Ray Data. Only this process reads the input and writes the output.

A row's answer depends on its number and on no neighbour, so it does not matter which actor has
it, in what order, or how often Ray tries it.
"""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from dunnock.backends.native.cores import default_threads
from dunnock.errors import DunnockError, listed
from dunnock.isa import chosen_isa
from dunnock.notices import logger, notice
from dunnock.tools.batch.asking import Answer, Asking
from dunnock.tools.batch.cluster import connected
from dunnock.tools.batch.identity import Identity, identity_of
from dunnock.tools.batch.repeats import each_note_once
from dunnock.tools.batch.sliding import Question, answers_to

_LARGEST_BLOCK, _BLOCKS_TO_SHARE = 256, 4  # rows; and a small job's blocks for each worker
# A dataset is held whole in Ray's object store, so a large input becomes several in turn.
_BLOCKS_PER_WORKER, _DATASET_CHARACTERS = 256, 128 << 20
_MOST_TRIES = 8  # or a block or a model that kills its worker would be tried for ever
_PASSED_ON = ("NANOCHAT_BASE_DIR",)


@dataclass(frozen=True)
class Spreading:
    address: str
    workers: int | None
    threads: int  # of each
    ask: Callable[[], Asking]  # loads the model; it is pickled for each worker
    identity: Identity

    def __call__(
        self, questions: Iterator[Question], count: int, seed: int
    ) -> Generator[Answer, None, None]:
        cpus = self.threads * (self.workers or max(default_threads() // self.threads, 1))
        with connected(self.address, cpus):
            import ray

            _configure(ray.data.DataContext.get_current())
            room, workers = self._sizes(ray.cluster_resources(), count)
            logger.info("Ray: %d worker%s", workers, "s" * (workers > 1))
            size = min(-(-count // (workers * _BLOCKS_TO_SHARE)), _LARGEST_BLOCK)
            try:
                while (dataset := _next_dataset(questions, size, workers)) is not None:
                    yield from _in_order(self._mapped(dataset, seed, room, workers))
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1][:300]
                raise DunnockError(
                    f"Ray could not finish the job: {cause} The answers so far are kept, so the "
                    "same command goes on from there, with or without --ray."
                ) from error

    @property
    def _gpus(self) -> int:
        return int("on cuda" in self.identity.arithmetic)

    def _sizes(self, resources: dict[str, float], count: int) -> tuple[int, int]:
        """How many workers the cluster has room for now, and how many to ask for."""
        room = int(resources.get("CPU", 0)) // self.threads
        if self._gpus:
            room = min(room, int(resources.get("GPU", 0)))
        if self.workers is None and not room:
            needs = f"{self.threads} CPU{'s' * (self.threads > 1)}{' and a GPU' * self._gpus}"
            raise DunnockError(
                f"The Ray cluster has no room for a worker, which needs {needs}. Lower --threads, "
                "or give --workers to wait for the cluster to grow."
            )
        workers = min(self.workers or room, count)
        if workers > room:
            notice(f"The Ray cluster has room for {room} of {workers} workers until it grows.")
        return room, workers

    def _mapped(self, dataset: Any, seed: int, room: int, workers: int) -> Any:
        import ray

        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment["DUNNOCK_ISA"] = chosen_isa().name
        pool = ray.data.ActorPoolStrategy(min_size=max(min(room, workers), 1), max_size=workers)
        return dataset.map_batches(
            _Worker,
            fn_constructor_args=(self, os.getcwd(), environment, seed),
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            num_cpus=self.threads,
            num_gpus=self._gpus,
            max_restarts=_MOST_TRIES,
            max_task_retries=_MOST_TRIES,
        )


def _configure(context: Any) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a block of long answers may take any time


def _next_dataset(questions: Iterator[Question], size: int, workers: int) -> Any:
    """Each block is one item of JSON, so that Arrow converts no text. None if no row is left."""
    import ray

    items: list[dict[str, object]] = []
    characters = 0
    while len(items) < workers * _BLOCKS_PER_WORKER and characters < _DATASET_CHARACTERS:
        if not (block := list(itertools.islice(questions, size))):
            break
        text = json.dumps(block)
        items.append({"block": len(items), "questions": text})
        characters += len(text)
    return ray.data.from_items(items, override_num_blocks=len(items)) if items else None


def _in_order(dataset: Any) -> Iterator[Answer]:
    waiting: dict[int, str] = {}
    due = 0
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for item in batch.to_pylist():
            if item["failure"]:
                raise DunnockError(item["failure"])
            for note in json.loads(item["notes"]):
                notice(note)
            waiting[item["block"]] = item["answers"]
        while due in waiting:
            yield from json.loads(waiting.pop(due))
            due += 1


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class _Worker:
    """One model. What stops it goes back as data, which Ray neither wraps nor tries again."""

    def __init__(self, job: Spreading, folder: str, environment: dict[str, str], seed: int) -> None:
        self._seed, self._failure = seed, ""
        self._notes = _Notes()
        os.environ.update(environment)
        with contextlib.suppress(OSError):  # a hub name or a whole path needs no such folder
            os.chdir(folder)
        try:
            self._asking = job.ask()
            _check_same(identity_of(self._asking, job.identity.parts["input"]), job.identity)
        except DunnockError as error:
            self._fail(
                f"{error} Every node needs the same Dunnock, and the same files at the same "
                "paths. If their CPUs differ, set DUNNOCK_ISA to a set that all of them have."
            )
        logger.addHandler(self._notes)  # those of loading have been given already

    def __call__(self, batch: Any) -> dict[str, list[object]]:
        items = [self._answered(item) for item in batch.to_pylist()]
        return {name: [item[name] for item in items] for name in items[0]}

    def _answered(self, item: dict[str, Any]) -> dict[str, object]:
        answers: list[Answer] = []
        self._notes.messages.clear()
        if not self._failure:
            questions = (Question(*each) for each in json.loads(item["questions"]))
            try:
                with each_note_once():
                    answers = list(answers_to(questions, self._asking, self._seed))
            except DunnockError as error:
                self._fail(str(error))
        texts = {"answers": json.dumps(answers), "notes": json.dumps(self._notes.messages)}
        return {"block": item["block"], "failure": self._failure, **texts}

    def _fail(self, message: str) -> None:
        import ray

        self._failure = f"On the Ray worker at {ray.util.get_node_ip_address()}: {message}"


def _check_same(own: Identity, wanted: Identity) -> None:
    if own.arithmetic != wanted.arithmetic:
        raise DunnockError(f"It runs {own.arithmetic}, and the job is for {wanted.arithmetic}.")
    if differences := own.differences(wanted):
        raise DunnockError(f"It differs from this machine in its {listed(differences)}.")
