"""Plans in PyTorch, on a GPU or the CPU. Importing this imports PyTorch.

On the host, `backend.py` takes a step, and `batching.py` pads it to rectangles. `replay.py` records
those of single tokens, by `graphs.py` on CUDA.

    program.py    a plan as a list of calls, after the pass of `joining.py`
    frames.py     what those calls know of their rectangle
    rowwise.py, products.py, attention.py, turning.py   the calls themselves
    weights.py    the matrices on the device
    storage.py    the cache on the device
    devices.py    all that differs between devices; `precision.py` keeps TF32 off
"""

from dunnock.backends.torch.backend import TorchBackend
from dunnock.backends.torch.devices import Device, best_gpu, is_out_of_memory, open_device

__all__ = ["Device", "TorchBackend", "best_gpu", "is_out_of_memory", "open_device"]
