"""What the user says of how a model is to run, checked, and the back end that follows from it."""

import importlib.util
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dunnock.backends.protocol import PlanBackend
from dunnock.errors import DunnockError, shown
from dunnock.extras import require_extra
from dunnock.notices import notice
from dunnock.options import Choice, Integer, Number, checked

if TYPE_CHECKING:
    from dunnock.backends.torch import Device

_BACKENDS = ("auto", "native", "numpy", "torch", "module")
_CPU_ONLY = ("native", "numpy")
_DEVICES = re.compile(r"cpu|auto|mps|cuda(:[0-9]{1,4})?")
_DTYPES = ("float32", "bfloat16", "float16")
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Runtime:
    """What the user says of how a model is to run."""

    choice: str  # of back end
    on_cpu: PlanBackend  # in float32, as verifying and calibrating a plan must be
    runner: PlanBackend  # of the finished plan; the same, unless there is a device
    device: "Device | None"  # where PyTorch runs the plan or the module, if that was asked for
    threads: int | None
    bits: int | None
    cache_mb: float | None


def checked_runtime(
    backend: object,
    threads: int | None = None,
    bits: int | None = None,
    cache_mb: float | None = None,
    device: object = "cpu",
    dtype: object = None,
) -> Runtime:
    if bits not in (None, 0, 4, 8):
        raise DunnockError(f"bits must be 8, 4, or 0 for the weights as stored, not {shown(bits)}.")
    if cache_mb is not None:
        cache_mb = checked("cache_mb", Number(0, above_least=True), cache_mb)
    if threads is not None:
        threads = checked("threads", Integer(1, _MOST_THREADS), threads)
    choice = checked("backend", Choice(_BACKENDS), backend)
    if choice == "module" and bits:
        raise DunnockError(
            "The module back end runs a module as it is, so it takes no bits. Drop one of the two."
        )
    opened = _device_for(choice, _checked_device(device), _checked_dtype(dtype), threads)
    runner = on_cpu = _new_backend(choice, threads)
    if opened:
        from dunnock.backends.torch import TorchBackend

        runner = TorchBackend(opened)
    return Runtime(choice, on_cpu, runner, opened, threads, bits, cache_mb)


def _new_backend(choice: str, threads: int | None) -> PlanBackend:
    if choice == "numpy":
        if threads is not None:
            raise DunnockError("threads does not apply to the NumPy back end. Drop one of the two.")
        from dunnock.backends.numpy import NumpyBackend

        return NumpyBackend()
    from dunnock.backends.native import NativeBackend

    return NativeBackend(threads)


def _by_name(value: object) -> object:
    """PyTorch's own devices and types stand for their names."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.device | torch.dtype):
        return str(value).removeprefix("torch.").replace("mps:0", "mps")
    return value


def _checked_device(device: object) -> str:
    if not isinstance(name := _by_name(device), str) or not _DEVICES.fullmatch(name):
        raise DunnockError(f"device must be cpu, cuda, cuda:N, mps or auto, not {shown(device)}.")
    return name


def _checked_dtype(dtype: object) -> str:
    name: str = checked("dtype", Choice(_DTYPES), "float32" if dtype is None else _by_name(dtype))
    return name


def _device_for(choice: str, name: str, dtype: str, threads: int | None) -> "Device | None":
    """None if nothing is asked of PyTorch but to run a module as it was built."""
    if name == "auto":
        name = (choice not in _CPU_ONLY and _best_gpu()) or "cpu"
        if name == "cpu" and choice == "auto" and dtype != "float32":
            notice(f"PyTorch finds no GPU, so the model runs on the CPU, and not in {dtype}.")
            return None
    if name == "cpu" and choice != "torch":
        if dtype == "float32":
            return None
        if choice != "module":
            raise DunnockError(
                f"The dtype {dtype} is for a GPU, or for the back ends torch and module. Name one "
                "of those, or use bits=8 to go faster on the CPU."
            )
    if choice in _CPU_ONLY:
        raise DunnockError(
            f"The {choice} back end runs only on the CPU, not on {name}. Drop one of the two."
        )
    feature = f"The {choice} back end" if name == "cpu" else f"The device {name}"
    require_extra(feature, "torch", "torch")
    from dunnock.backends.torch import open_device

    opened = open_device(name, dtype, threads)
    if threads is not None and name != "cpu":
        notice(f"The model runs on {name}, so threads applies only to preparing it on the CPU.")
    return opened


def _best_gpu() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return None
    from dunnock.backends.torch import best_gpu

    return best_gpu()
