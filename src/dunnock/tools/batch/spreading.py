"""Answering on Ray Data. Only this process reads the input and writes the output.

A row's answer depends on its number and on no neighbour, so it does not matter which actor has
it, in what order, or how often Ray tries it.
"""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from dunnock.backends.native.cores import default_threads
from dunnock.errors import DunnockError
from dunnock.isa import chosen_isa
from dunnock.notices import logger, notice
from dunnock.tools.batch.asking import Answer, Asking
from dunnock.tools.batch.cluster import connected
from dunnock.tools.batch.identity import Identity
from dunnock.tools.batch.sliding import Question

_LARGEST_BLOCK, _BLOCKS_TO_SHARE = 256, 4  # rows; and a small job's blocks for each worker
# A dataset is held whole in Ray's object store, so a large input becomes several in turn.
_BLOCKS_PER_WORKER, _DATASET_CHARACTERS = 256, 128 << 20
_MOST_TRIES = 4  # of one block
_PASSED_ON = ("NANOCHAT_BASE_DIR",)


@dataclass(frozen=True)
class Spreading:
    address: str
    workers: int | None
    threads: int  # of each
    gpus: int  # of each: 0 or 1
    ask: Callable[[], Asking]  # loads the model; it is pickled for each worker
    identity: Identity

    def __call__(
        self, questions: Iterator[Question], count: int, seed: int
    ) -> Generator[Answer, None, None]:
        cpus = self.threads * (self.workers or max(default_threads() // self.threads, 1))
        # Ray prints its news of dead workers.
        with contextlib.redirect_stdout(sys.stderr), connected(self.address, cpus):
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

    def _sizes(self, resources: dict[str, float], count: int) -> tuple[int, int]:
        """How many workers the cluster has room for now, and how many to ask for."""
        room = int(resources.get("CPU", 0)) // self.threads
        if self.gpus:
            room = min(room, int(resources.get("GPU", 0)))
        if self.workers is None and not room:
            needs = f"{self.threads} CPU{'s' * (self.threads > 1)}{' and a GPU' * self.gpus}"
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

        from dunnock.tools.batch.worker import Orders, Tries, Worker

        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment["DUNNOCK_ISA"] = chosen_isa().name
        orders = Orders(self.ask, self.identity, seed, os.getcwd(), environment, _MOST_TRIES)
        tries = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Tries).remote()
        pool = ray.data.ActorPoolStrategy(min_size=max(min(room, workers), 1), max_size=workers)
        return dataset.map_batches(
            Worker,
            fn_constructor_args=(orders, tries),
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            num_cpus=self.threads,
            num_gpus=self.gpus,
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
    waiting: dict[int, list[Answer]] = {}
    due = 0
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for item in batch.to_pylist():
            reply = json.loads(item["reply"])
            if reply["failure"]:
                raise DunnockError(reply["failure"])
            for note in reply["notes"]:
                notice(note)
            waiting[item["block"]] = reply["answers"]
        while due in waiting:
            yield from waiting.pop(due)
            due += 1
