"""Where tensors live. All that differs between the CPU, CUDA and MPS is here."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from dunnock.backends.native.cores import usable_cpus
from dunnock.backends.torch.graphs import CAPTURING, Graphs
from dunnock.backends.torch.precision import full_precision
from dunnock.errors import DunnockError, MemoryShortageError

Work = Callable[[], None]

_Result = TypeVar("_Result")
_OLDEST_PYTORCH = "2.9"
# Before this, its fused attention misreads a mask that all heads share, and says nothing.
_OLDEST_FOR_MPS = "2.13"
_SMALL_BYTES = 8 << 20  # smaller tensors share their blocks in PyTorch's allocators
_INSTALL = "as https://pytorch.org/get-started/locally describes"
# Only CUDA's allocator has an exception of its own.
_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|Invalid buffer size"
)


class Device:
    """The CPU, and what the others have in common with it. `dtype` is that of products."""

    widens_products = False  # whether a product of 16-bit matrices can be had in float32
    attends_to_views = True

    def __init__(self, place: torch.device, dtype: torch.dtype, threads: int | None = None) -> None:
        self.place, self.dtype = place, dtype
        self.is_narrow = dtype != torch.float32
        self._threads = threads and min(threads, usable_cpus())
        self._largest_work = _SMALL_BYTES  # since memory was last released

    def __str__(self) -> str:
        return f"{self.place} in {str(self.dtype).removeprefix('torch.')}"

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds every use. The modes of the program around us neither apply nor change."""
        threads = torch.get_num_threads()
        with torch.inference_mode(), full_precision(self.place.type):
            if self._threads in (None, threads):  # setting it empties oneDNN's caches
                yield
                return
            try:
                torch.set_num_threads(self._threads)
                yield
            finally:
                torch.set_num_threads(threads)

    def explained(
        self,
        work: Callable[[], _Result],
        subject: str,
        advice: str,
        vacate: Work = lambda: None,
    ) -> _Result:
        """Does the work here. If memory runs out, it frees what it can and says what to do."""
        with self.working():
            with UnlessOutOfMemory():
                return work()
            # Out here, no traceback keeps the failed work's tensors alive.
            with UnlessOutOfMemory():  # the host may be as full as the device
                vacate()
            self.release_memory()
        raise MemoryShortageError(
            f"There is too little memory on {self.place} for {subject}. {advice}."
        )

    def tensor(self, array: NDArray[Any]) -> Tensor:
        # A copy, as PyTorch takes neither read-only arrays nor negative strides.
        return torch.from_numpy(array.copy()).to(self.place)

    def host_rows(self, rows: int, size: int) -> Tensor:
        return torch.empty(rows, size, dtype=torch.float32, device="cpu")

    def download(self, source: Tensor, target: Tensor) -> None:
        """Into some of `host_rows`, which may be read after `wait`."""
        target.copy_(source)

    def wait(self) -> None:
        pass

    def release_memory(self) -> None:
        """Hands back what PyTorch keeps of freed tensors."""
        self._largest_work = _SMALL_BYTES
        self._empty_cache()

    def _empty_cache(self) -> None:
        pass

    def make_room(self, working_bytes: int) -> None:
        """PyTorch keeps each freed block, and cannot join two for a larger tensor.

        So a long prompt, whose every chunk needs more than the last, would hold the sum of them.
        """
        if working_bytes > self._largest_work:
            self.release_memory()
            self._largest_work = working_bytes

    def record(self, work: Work) -> Work:
        """A function that does the work, on the same tensors each time.

        Recordings share their working memory, so they must run one at a time.
        """
        return work


class Mps(Device):
    attends_to_views = False  # its fused attention has misread strided operands

    def _empty_cache(self) -> None:
        torch.mps.empty_cache()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with _turns(self.place), super().working():
            yield


class Cuda(Device):
    """Everything runs on one stream of our own, so that no step waits for a trainer's work."""

    widens_products = True

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with (
            _turns(self.place),
            torch.cuda.device(self.place),
            torch.cuda.stream(_stream(self.place)),
            super().working(),
        ):
            yield

    def host_rows(self, rows: int, size: int) -> Tensor:
        # PyTorch recycles pinned blocks, so each step can have its own, and no row is copied twice.
        return torch.empty(rows, size, dtype=torch.float32, device="cpu", pin_memory=True)

    def download(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        _stream(self.place).synchronize()

    def _empty_cache(self) -> None:
        # Some releases of PyTorch refuse this for good once a capture has failed.
        with CAPTURING, contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()

    def record(self, work: Work) -> Work:
        # A graph's pool cannot use what the rehearsal has freed, nor have it released in a capture.
        self.release_memory()
        return _graphs(self.place).capture(work)


_LOCKS: dict[torch.device, threading.RLock] = {}


def _turns(place: torch.device) -> threading.RLock:
    """Models on one device share its stream, and their recordings' working memory."""
    return _LOCKS.setdefault(place, threading.RLock())


@functools.cache
def _stream(place: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(place)


@functools.cache
def _graphs(place: torch.device) -> Graphs:
    return Graphs(place)


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, DunnockError):  # as an error in a user's code arrives
        return is_out_of_memory(error.__cause__)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


class UnlessOutOfMemory:
    """If memory runs out, the block ends early and what follows it runs.

    It is no generator, whose frame could keep the traceback and its tensors alive in a cycle.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return is_out_of_memory(error)


def best_gpu() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def open_device(name: str, dtype: str, threads: int | None = None) -> Device:
    """`name` is cpu, mps, cuda or cuda:N."""
    _require_version(_OLDEST_PYTORCH, "The torch back end, or a GPU,")
    kind = getattr(torch, dtype)
    if name == "cpu":
        return Device(torch.device("cpu"), kind, threads)
    if name == "mps":
        _require_mps()
        return Mps(torch.device("mps", 0), kind)
    return Cuda(_cuda_place(name, kind), kind)


def _require_version(oldest: str, subject: str) -> None:
    if torch.__version__ < oldest:  # compared as versions, not as text
        raise DunnockError(
            f"{subject} needs PyTorch {oldest} or later, and this is {torch.__version__}. Run "
            "`pip install --upgrade torch`."
        )


def _require_mps() -> None:
    if not torch.backends.mps.is_available():
        cause = "finds no Apple GPU" if torch.backends.mps.is_built() else "was built without MPS"
        raise DunnockError(
            f"The device mps is absent: PyTorch {torch.__version__} {cause}. It needs a Mac with "
            "Apple silicon, a recent macOS, and `pip install torch` in an arm64 Python. Or use "
            "the device cpu or auto."
        )
    _require_version(_OLDEST_FOR_MPS, "The device mps")


def _cuda_place(name: str, dtype: torch.dtype) -> torch.device:
    if not torch.backends.cuda.is_built():
        raise DunnockError(
            f"The device {name} is absent: PyTorch {torch.__version__} was built without CUDA. "
            f"Install a CUDA build, {_INSTALL}, or use the device cpu or auto."
        )
    if not torch.cuda.is_available():
        raise DunnockError(
            f"The device {name} is absent: PyTorch finds no GPU. Install a driver that suits "
            f"PyTorch {torch.__version__} (`nvidia-smi` shows the present one) and check "
            "CUDA_VISIBLE_DEVICES, or use the device cpu or auto."
        )
    number, count = name.partition(":")[2], torch.cuda.device_count()
    index = int(number) if number else torch.cuda.current_device()
    if index >= count:
        present = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise DunnockError(f"The device {name} is absent: PyTorch finds {present}. Choose again.")
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(index) < (8, 0):
        raise DunnockError(
            f"{torch.cuda.get_device_name(index)} has no bfloat16 arithmetic. Use the dtype "
            "float16 or float32."
        )
    return torch.device("cuda", index)
