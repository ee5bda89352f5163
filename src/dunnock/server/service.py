"""What all requests share: the model, its thread, the workers, the places and the counts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dunnock.model import Model
from dunnock.server import fields, limits, values
from dunnock.server.answers import Answer
from dunnock.server.driver import Driver
from dunnock.server.metrics import Metrics
from dunnock.server.work import Work

_WORKERS = 8
_Result = TypeVar("_Result")


class Service:
    def __init__(
        self, model: Model, name: str, defaults: Mapping[str, object], places: int
    ) -> None:
        self.name = name
        self.places, self.taken = places, 0
        self._desk = desk = model._desk(defaults)
        limits.check_options(desk.options({}), 1)
        self.driver = Driver(desk)
        self.metrics = Metrics(lambda: self.taken, lambda: desk.scheduler.jobs)
        self._workers = ThreadPoolExecutor(_WORKERS, "dunnock-worker")

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self.driver.start()
        try:
            yield
        finally:
            self.driver.stop()
            self._workers.shutdown(cancel_futures=True)

    async def aside(self, function: Callable[[], _Result]) -> _Result:
        """For what would hold up the event loop or the steps: tokenising, compiling, ranking."""
        return await asyncio.wrap_future(self._workers.submit(function))

    def prepared(self, body: bytes, *, is_chat: bool) -> Answer:
        ask = fields.read(values.parsed(body), self.name, is_chat=is_chat)
        return Answer(Work(self._desk, ask), self._desk.tokenizer, self.name)
