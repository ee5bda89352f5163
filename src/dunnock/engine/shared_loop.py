"""One thread at a time runs a step, for all. The others watch for their own results."""

import os
import threading
import weakref
from collections.abc import Callable

from dunnock.engine.interrupts import DeferredInterrupt
from dunnock.errors import DunnockError


class SharedLoop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stepping: int | None = None  # the thread that is in a step
        self._stepped = threading.Condition()
        self._watchers = 0
        self._is_abandoned = False  # in the middle of a step, by a thread that a fork left behind
        _ALL.add(self)

    def repeat(self, step: Callable[[], None], until: Callable[[], object]) -> None:
        """Ctrl-C takes effect between steps."""
        lock, thread = self._lock, threading.get_ident()
        if self._stepping == thread:
            raise DunnockError(
                "A processor cannot use the model that is calling it, which is in the middle of a "
                "step. Load the model a second time for that."
            )
        with DeferredInterrupt() as interrupt:
            while not until():
                # Locks are not fair, so queueing on this one could outlast our own job.
                if lock.locked():
                    self._watch_one_step()
                else:
                    try:
                        with lock:
                            self._stepping = thread
                            try:
                                step()
                            finally:
                                self._stepping = None
                    finally:
                        if self._watchers:
                            self._wake_watchers()
                if interrupt.pending:
                    interrupt.deliver()

    def run_if_idle(self, work: Callable[[], None]) -> None:
        if self._lock.acquire(blocking=False):
            try:
                work()
            finally:
                self._lock.release()
                self._wake_watchers()

    def _watch_one_step(self) -> None:
        if self._is_abandoned:
            raise DunnockError(
                "This process was forked while another thread was running the model, so its copy "
                "is stuck in the middle of a step. Load the model again here, or fork while it is "
                "idle."
            )
        with self._stepped:
            self._watchers += 1
            try:
                if self._lock.locked():
                    self._stepped.wait()
            finally:
                self._watchers -= 1

    def _wake_watchers(self) -> None:
        with self._stepped:
            self._stepped.notify_all()


_ALL: weakref.WeakSet[SharedLoop] = weakref.WeakSet()


def _forget_other_threads() -> None:
    """Only the thread that forked lives on in the child."""
    for each in _ALL:
        each._stepped, each._watchers = threading.Condition(), 0
        if each._lock.locked() and each._stepping != threading.get_ident():
            each._is_abandoned, each._stepping = True, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
