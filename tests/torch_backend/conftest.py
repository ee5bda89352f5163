import pytest

import dunnock
from dunnock.backends.torch import best_gpu, storage
from support.devices import Recording


@pytest.fixture(scope="session")
def gpu():
    """Unlike other needs, this one is no failure in CI."""
    return best_gpu() or pytest.skip("needs a GPU that PyTorch can use")


@pytest.fixture
def cuda(gpu):
    return gpu if gpu == "cuda" else pytest.skip("needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def load(device):
    """The CPU uses one thread: at these sizes more would only wait for each other."""
    original, threads = dunnock.load, 1 if device == "cpu" else None

    def load(*arguments, **settings):
        if "backend" not in settings:
            settings |= {"backend": "torch", "device": device, "threads": threads}
        return original(*arguments, **settings)

    return load


@pytest.fixture
def recording(monkeypatch, tiny_folder):
    """The tiny model, with a cache that starts small and steps that are recorded."""
    monkeypatch.setattr(storage, "_FIRST_BYTES", 1)
    monkeypatch.setattr("dunnock.backends.torch.open_device", lambda *_: Recording())
    return dunnock.load(tiny_folder, "bytes", backend="torch")
