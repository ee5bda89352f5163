import pytest

import dunnock
from support.serving import serving


@pytest.fixture(scope="module")
def model(tiny_folder):
    return dunnock.load(tiny_folder, "bytes", threads=1)


@pytest.fixture(scope="module")
def url(model):
    with serving(model) as url:
        yield url
