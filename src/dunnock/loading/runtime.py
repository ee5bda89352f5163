"""What the user says of how a model is to run, checked, and the back end that follows from it."""

from dataclasses import dataclass

from dunnock.backends.protocol import PlanBackend
from dunnock.errors import DunnockError, shown
from dunnock.options import Choice, Integer, Number, checked

_BACKENDS = ("auto", "native", "numpy", "module")
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Runtime:
    """What the user says of how a model is to run."""

    choice: str  # of back end
    backend: PlanBackend
    threads: int | None
    bits: int | None
    cache_mb: float | None


def checked_runtime(
    backend: object,
    threads: int | None = None,
    bits: int | None = None,
    cache_mb: float | None = None,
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
    return Runtime(choice, _new_backend(choice, threads), threads, bits, cache_mb)


def _new_backend(choice: str, threads: int | None) -> PlanBackend:
    if choice == "numpy":
        if threads is not None:
            raise DunnockError("threads does not apply to the NumPy back end. Drop one of the two.")
        from dunnock.backends.numpy import NumpyBackend

        return NumpyBackend()
    from dunnock.backends.native import NativeBackend

    return NativeBackend(threads)
