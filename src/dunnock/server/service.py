"""What all requests share: the model, its thread, the workers, the places and the counts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dunnock.errors import DunnockError
from dunnock.model import Model
from dunnock.notices import notice
from dunnock.server import fields, limits, values
from dunnock.server.answers import Answer
from dunnock.server.driver import Driver
from dunnock.server.errors import ApiError
from dunnock.server.metrics import Metrics
from dunnock.server.work import Work
from dunnock.tools.desk import Desk

_WORKERS = 8
_Result = TypeVar("_Result")


def _desk_within_limits(model: Model, defaults: Mapping[str, object]) -> Desk:
    """A request that sets no option must be served."""
    own = model.info.defaults.get("max_tokens", 0)
    if own > limits.NEW_TOKENS and "max_tokens" not in defaults:
        notice(f"The model's max_tokens of {own:,} is cut to the limit, {limits.NEW_TOKENS:,}.")
        defaults = {**defaults, "max_tokens": limits.NEW_TOKENS}
    desk = Desk(model, defaults)
    try:
        limits.check_options(desk.options({}), 1)
    except ApiError as error:
        raise DunnockError(f"With these flags a plain request would be refused: {error}") from None
    return desk


class Service:
    def __init__(
        self, model: Model, name: str, defaults: Mapping[str, object], places: int
    ) -> None:
        self.name = name
        self.places, self.taken = places, 0
        self.desk = desk = _desk_within_limits(model, defaults)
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
        return Answer(Work(self.desk, ask), self.desk.tokenizer, self.name)
