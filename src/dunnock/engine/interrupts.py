"""Making Ctrl-C wait until the engine's books are straight."""

# `signal` wraps these functions in enum look-ups, which would slow every streamed token.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self


class DeferredInterrupt:
    """Holds back Python's handler of Ctrl-C, until `deliver` or the end of the block.

    It could otherwise strike between taking a page and recording it, or inside another caller's
    request. Handlers run only in the main thread, so other threads need nothing.
    """

    def __init__(self) -> None:
        self.pending = False
        self._handler: Callable[[int, FrameType | None], object] | None = None

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self._hold)
        return self

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self.pending = True

    def deliver(self) -> None:
        if self.pending and self._handler:
            self.pending = False
            self._handler(signal.SIGINT, None)

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()
