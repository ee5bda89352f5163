"""Capturing work as CUDA graphs.

Not by `torch.cuda.graph`, which shares its stream with other users, and leaves it current when a
capture fails.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

CAPTURING = threading.Lock()  # PyTorch allows a process one capture at a time


class Graphs:
    """Those of one device, whatever their model. They must be replayed one at a time.

    They are captured on a stream that never runs anything, into one pool of memory:

    - PyTorch keeps a cuBLAS workspace for each stream, and frees it when any graph of that stream
      dies, or `torch.compile` records one. Made within a capture, it lies in the pool, which stays
      ours for as long as any of our graphs can use it.
    - To free pinned rows, as any thread may at any time, is to record an event on the stream that
      filled them. That must not be one that is being captured.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._start_afresh()

    def _start_afresh(self) -> None:
        # PyTorch hands out 32 streams of each priority in turn, and few programs ask for these.
        self._stream = torch.cuda.Stream(self._place, priority=-1)
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Gives a function that does the work on the current stream."""
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._alive), None)  # a pool cannot be used after its last graph
        try:
            with CAPTURING, _no_collection(), torch.cuda.stream(self._stream):
                _capture(graph, None if sibling is None else sibling.pool(), work)
        except BaseException:
            self._start_afresh()  # some releases of PyTorch leave the pool in mid-capture
            raise
        self._alive.add(graph)
        return graph.replay


def _capture(graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], None]) -> None:
    # This makes tensors that every graph of the process shares, so they must be ordinary ones.
    with torch.inference_mode(False):
        # By default, what any other thread does with CUDA meanwhile would be an error.
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        work()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the stream is unusable until this is called
            graph.capture_end()
        raise
    graph.capture_end()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A finaliser that frees another graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
