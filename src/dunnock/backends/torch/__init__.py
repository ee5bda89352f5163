"""Plans in PyTorch, on a GPU or the CPU. Importing this imports PyTorch."""

from dunnock.backends.torch.backend import TorchBackend
from dunnock.backends.torch.devices import Device, best_gpu, is_out_of_memory, open_device

__all__ = ["Device", "TorchBackend", "best_gpu", "is_out_of_memory", "open_device"]
