"""Capturing, against a stand-in for CUDA that has PyTorch's signatures and its rules for pools."""

import contextlib
import gc
import inspect
import itertools
import weakref

import pytest
import torch

from dunnock.backends.torch.graphs import Graphs


class FakeCuda:
    def __init__(self, monkeypatch):
        self.current, self.capturing, self.launches = "working", None, []
        self.alive, numbers, cuda = weakref.WeakSet(), itertools.count(1), self
        signature = inspect.signature(torch.cuda.CUDAGraph.capture_begin)

        class Graph:
            def capture_begin(self, *arguments, **settings):
                pool = signature.bind(self, *arguments, **settings).arguments.get("pool")
                assert pool is None or pool in {each.pool() for each in cuda.alive}
                assert not cuda.capturing
                self.own_pool, cuda.capturing = pool or next(numbers), cuda.current
                self.stream = cuda.current

            def capture_end(self):
                assert cuda.capturing == cuda.current
                cuda.capturing = None
                cuda.alive.add(self)

            def pool(self):
                return self.own_pool

            def replay(self):
                cuda.launches.append((cuda.current, self.stream, self.own_pool))

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "Stream", lambda place, priority: next(numbers))
        monkeypatch.setattr(torch.cuda, "stream", self.on)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def stream_and_pool_of(self, replay):
        replay()
        replayed_on, captured_on, pool = self.launches.pop()
        assert replayed_on == "working" != captured_on
        return captured_on, pool


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def graphs(cuda):
    return Graphs(torch.device("cuda", 0))


def test_the_work_is_done_within_the_capture_with_no_collection(cuda, graphs):
    seen = []
    graphs.capture(lambda: seen.append((cuda.capturing == cuda.current, gc.isenabled())))
    assert (seen, cuda.capturing, gc.isenabled()) == ([(True, False)], None, True)


def test_graphs_share_a_pool_until_the_last_one_dies(cuda, graphs):
    first, second = graphs.capture(list), graphs.capture(list)
    stream, pool = cuda.stream_and_pool_of(first)
    del first
    third = graphs.capture(list)
    assert cuda.stream_and_pool_of(second) == cuda.stream_and_pool_of(third) == (stream, pool)
    del second, third
    assert not cuda.alive
    assert cuda.stream_and_pool_of(graphs.capture(list))[1] != pool


def test_a_failed_capture_is_ended_and_its_stream_and_pool_are_left(cuda, graphs):
    earlier = graphs.capture(list)
    with pytest.raises(ZeroDivisionError):
        graphs.capture(lambda: 1 / 0)
    assert (cuda.capturing, cuda.current, gc.isenabled()) == (None, "working", True)
    later = graphs.capture(list)
    assert not {*cuda.stream_and_pool_of(earlier)} & {*cuda.stream_and_pool_of(later)}
