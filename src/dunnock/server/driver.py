"""The one thread that runs the model's steps, for every request."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sized

from dunnock.server.errors import logger
from dunnock.tools.desk import Desk, Job

# Waking the event loop, and then the client, takes a core from the kernels. After its first token
# a stream is woken only on this beat, which all share.
_BEAT_SECONDS = 0.04


class Order:
    """Jobs, as the event loop waits for them. It is woken when they end, or when there is news."""

    def __init__(self, jobs: Iterable[Job], news: Sized) -> None:
        self.jobs = deque(jobs)  # those that are not known to be done; only the driver uses it
        self.news = news
        self.due = 0.0
        self.is_done = False
        self.error: BaseException | None = None
        self.changed = asyncio.Event()

    async def next_change(self) -> None:
        await self.changed.wait()
        self.changed.clear()

    def failure(self) -> BaseException | None:
        return next((job.error for job in self.jobs if job.error), None)

    def check(self) -> None:
        if (error := self.error) is not None:
            raise error if isinstance(error, Exception) else RuntimeError(repr(error))


class Driver:
    def __init__(self, desk: Desk) -> None:
        self._scheduler = desk.scheduler
        self._mail: deque[tuple[Order, bool]] = deque()  # with whether to start it, or to drop it
        self._has_mail = threading.Event()
        self._orders: dict[Order, None] = {}
        self._is_stopping = False
        self._next_search = 0.0
        self._thread = threading.Thread(target=self._run, name="dunnock-driver", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Cancels what is left, and waits for the step in progress."""
        self._is_stopping = True
        self._has_mail.set()
        self._thread.join()

    @contextlib.contextmanager
    def running(self, jobs: Iterable[Job], news: Sized = ()) -> Iterator[Order]:
        """Whatever is not done at the end of the block is cancelled."""
        self._post(order := Order(jobs, news), starts=True)
        try:
            yield order
        finally:
            if not order.is_done:
                self._post(order, starts=False)

    def _post(self, order: Order, *, starts: bool) -> None:
        self._mail.append((order, starts))
        self._has_mail.set()

    def _run(self) -> None:
        while not self._is_stopping:
            self._has_mail.wait()
            self._has_mail.clear()
            try:
                self._scheduler.drive(self._between_steps)
            except BaseException as error:  # as when a user's processor calls `exit`
                logger.error("A step failed.", exc_info=error)
                self._wake([self._end(order, error) for order in list(self._orders)])
                self._has_mail.set()
        for order in list(self._orders):
            self._end(order, None)

    def _between_steps(self) -> bool:
        """True when there is nothing to run."""
        while self._mail:
            order, starts = self._mail.popleft()
            if starts:
                self._orders[order] = None
                for job in order.jobs:
                    self._scheduler.submit(job)
            else:
                self._end(order, None)
        now, woken = time.monotonic(), []
        # Looking at every job for a failure would cost too much at every step.
        if searches := now >= self._next_search:
            self._next_search = now + _BEAT_SECONDS
        for order in self._orders:
            if order.jobs[0].done or (searches and order.failure()):
                woken.append(order)
            elif now >= order.due and order.news:
                order.due = (now // _BEAT_SECONDS + 1) * _BEAT_SECONDS
                woken.append(order)
        if woken:
            self._wake([self._settled(order) for order in woken])
        return self._is_stopping or not self._orders

    def _settled(self, order: Order) -> Order:
        jobs, error = order.jobs, order.failure()
        while jobs and jobs[0].done and not error:
            error = jobs.popleft().error
        return self._end(order, error) if error or not jobs else order

    def _end(self, order: Order, error: BaseException | None) -> Order:
        self._orders.pop(order, None)
        while order.jobs:
            self._scheduler.cancel(order.jobs.popleft())
        order.error, order.is_done = error, True
        return order

    def _wake(self, orders: list[Order]) -> None:
        self._loop.call_soon_threadsafe(_set_changed, orders)


def _set_changed(orders: list[Order]) -> None:
    for order in orders:
        order.changed.set()
