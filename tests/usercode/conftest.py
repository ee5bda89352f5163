import pytest

from support.hobby import Hobby


@pytest.fixture
def hobby(tmp_path):
    folder = tmp_path / "a user's home" / "mon modèle"
    folder.mkdir(parents=True)
    return Hobby(folder)
