"""A stand-in for CUDA on the CPU's memory, with PyTorch's signatures and the rules that it states.

- A capture runs nothing. It may neither read a value nor copy from the host.
- A pool cannot be used after its last graph, nor be emptied during a capture.
- A copy to pinned memory that does not block arrives only when its stream is waited for.
"""

import contextlib
import inspect
import itertools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.devices import Launches, replaying, tensors_in

_ATEN = torch.ops.aten


class _Capture(Launches):
    """It has to compute, to know each result's shape. What it overwrites is put back."""

    def __init__(self):
        super().__init__()
        self._before = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (_ATEN._local_scalar_dense.default, _ATEN.lift_fresh.default):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if op._schema.is_mutable:
            self._before += [(each, each.clone()) for each in tensors_in(args[0])]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def undo(self):
        for tensor, values in reversed(self._before):
            tensor.copy_(values)


class Kernels(TorchDispatchMode):
    """What only CUDA can do: products that widen, and pinned memory."""

    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op in (_ATEN.mm.dtype, _ATEN.bmm.dtype):
            assert args[0].dtype == args[1].dtype != args[2] == torch.float32
            return args[0].float() @ args[1].float()
        if kwargs.pop("pin_memory", False):
            pinned = op(*args, **kwargs).fill_(torch.nan)
            self._cuda.pinned.add(pinned.untyped_storage())
            return pinned
        if op is _ATEN.copy_.default and args[0].untyped_storage() in self._cuda.pinned:
            assert args[2:] == (True,)
            self._cuda.current.downloads.append((args[0], args[1].clone()))
            self._cuda.downloaded_rows += len(args[0])
            return args[0]
        return op(*args, **kwargs)


class _Stream:
    def __init__(self, device=None, priority=0):
        self.downloads = []

    def synchronize(self):
        while self.downloads:
            target, values = self.downloads.pop(0)
            target.numpy()[:] = values.numpy()


class FakeCuda:
    def __init__(self, monkeypatch):
        self.current = self.default = _Stream()
        self.capturing, self.launches, self.events = None, [], []
        self.alive, self.pinned, self.downloaded_rows = weakref.WeakSet(), weakref.WeakSet(), 0
        numbers, cuda = itertools.count(1), self
        signature = inspect.signature(torch.cuda.CUDAGraph.capture_begin)

        class Graph:
            def capture_begin(self, *arguments, **settings):
                pool = signature.bind(self, *arguments, **settings).arguments.get("pool")
                assert pool is None or pool in {each.pool() for each in cuda.alive}
                assert not cuda.capturing
                assert cuda.current is not cuda.default
                self.own_pool, cuda.capturing = pool or next(numbers), cuda.current
                self.stream = cuda.current
                cuda.events.append("capture")
                self._capture = _Capture().__enter__()

            def capture_end(self):
                assert cuda.capturing is cuda.current
                self._capture.__exit__(None, None, None)
                self._capture.undo()
                cuda.capturing, self._replay = None, replaying(self._capture.calls)
                cuda.alive.add(self)

            def pool(self):
                return self.own_pool

            def replay(self):
                cuda.launches.append((cuda.current, self.stream, self.own_pool))
                self._replay()

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "Stream", _Stream)
        monkeypatch.setattr(torch.cuda, "stream", self._on)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "empty_cache", self._empty_cache)

    @contextlib.contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def _empty_cache(self):
        assert not self.capturing
        self.events.append("release")

    def stream_and_pool_of(self, replay):
        replay()
        replayed_on, captured_on, pool = self.launches.pop()
        assert replayed_on is self.current is not captured_on
        return captured_on, pool
