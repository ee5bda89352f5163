import pytest

import dunnock
from dunnock.backends.torch import best_gpu


@pytest.fixture(scope="session")
def gpu():
    """Unlike other needs, this one is no failure in CI."""
    return best_gpu() or pytest.skip("needs a GPU that PyTorch can use")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def load(device):
    """On one thread: at these sizes more would only wait for each other."""
    original = dunnock.load

    def load(*arguments, **settings):
        if "backend" not in settings:
            settings |= {"backend": "torch", "device": device, "threads": 1}
        return original(*arguments, **settings)

    return load
