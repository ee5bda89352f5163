import pytest

import dunnock
from support.drafting import save_predictable


@pytest.fixture(scope="session")
def sure_folder(tmp_path_factory):
    return save_predictable(tmp_path_factory.mktemp("sure"))


@pytest.fixture
def sure(sure_folder):
    return dunnock.load(sure_folder, "bytes", threads=1)
