"""What Dunnock tells its user on the side: assumptions, departures and progress.

Everything goes through the `dunnock` logger, so it reaches standard error unless a program
configures logging otherwise.
"""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

logger = logging.getLogger("dunnock")

_SECONDS_BEFORE_BAR = 1.0
_SECONDS_BETWEEN_LINES = 5.0
_MOST_SECONDS_OF_SILENCE = 60.0


def notice(message: str) -> None:
    logger.warning("%s", message)


def notices_are_shown() -> bool:
    return logger.isEnabledFor(logging.WARNING)


@contextlib.contextmanager
def once_for_each(kind_of: Callable[[logging.LogRecord], str | None], most: int) -> Iterator[None]:
    """Lets through the first record of each of that many kinds, and any that has no kind."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (kind := kind_of(record)) is None:
            return True
        if kind in seen or len(seen) >= most:
            return False
        seen.add(kind)
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


class Progress:
    """Silent while the work is quick. Then a bar on a terminal, or a logged line now and then."""

    def __init__(self, description: str, total: float) -> None:
        self._description = description
        self._total = total
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty() and notices_are_shown()
        delay = _SECONDS_BEFORE_BAR if self._on_terminal else _SECONDS_BETWEEN_LINES
        self._due = time.monotonic() + delay
        self._bar: rich.progress.Progress | None = None
        self._said, self._said_at = -1, 0.0

    def reach(self, done: float) -> None:
        if time.monotonic() < self._due:
            return
        if self._on_terminal:
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=done, refresh=True)
            self._due = time.monotonic() + 0.1
        else:
            percent, now = int(100 * done / self._total), time.monotonic()
            if percent != self._said or now >= self._said_at + _MOST_SECONDS_OF_SILENCE:
                logger.info("%s: %d%%", self._description, percent)
                self._said, self._said_at = percent, now
            self._due = now + _SECONDS_BETWEEN_LINES

    def _start_bar(self) -> "rich.progress.Progress":
        import rich.console
        import rich.progress

        bar = rich.progress.Progress(
            console=rich.console.Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(self._description, total=self._total)
        bar.start()
        return bar

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._bar:
            self._bar.stop()
