import pytest

from support.batching import PROCESSORS


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The working folder, with some processors in `own.py`."""
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "own.py").write_text(PROCESSORS)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def model(tiny_folder):
    """The words that name the tiny model."""
    return [tiny_folder, "--tokenizer", "bytes", "--threads", 1]
