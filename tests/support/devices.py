"""The CPU, made to behave as a GPU does where that matters to the torch back end."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dunnock.backends.torch import Device
from dunnock.backends.torch.devices import Cuda, Mps


def tensors_in(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


class Launches(TorchDispatchMode):
    """Lists each call that reaches a kernel, as `(op, args, kwargs, result)`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = op(*args, **kwargs)
            self.calls.append((op, args, kwargs, result))
        return result


def replaying(calls):
    """As a CUDA graph: the same kernels on the same memory, with none of the Python between."""
    calls = [call for call in calls if not call[0].is_view]

    def replay():
        for op, args, kwargs, result in calls:
            pairs = zip(tensors_in(result), tensors_in(op(*args, **kwargs)), strict=True)
            for old, new in pairs:
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    return replay


class Recording(Device):
    def __init__(self, dtype=torch.float32):
        super().__init__(torch.device("cpu"), dtype, threads=1)
        self.recordings = 0

    def record(self, work):
        self.recordings += 1
        with Launches() as launches:
            work()
        return replaying(launches.calls)


class Valueless(Device):
    """It makes the choices of CUDA or of MPS, and keeps the calls of each recorded step."""

    def __init__(self, kind, dtype):
        super().__init__(torch.device("meta"), dtype)
        like = {"cuda": Cuda, "mps": Mps}[kind]
        self.widens_products, self.attends_to_views = like.widens_products, like.attends_to_views
        self.recordings = []

    def download(self, source, target):
        target.zero_()

    def record(self, work):
        with Launches() as launches:
            work()
        self.recordings.append(launches.calls)
        return lambda: None
