import shutil

import hypothesis
import pytest

import dunnock
from support import models, needs

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_real_cache(tmp_path_factory):
    """Nothing touches the user's own cache, not even a fixture or a command in another process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DUNNOCK_CACHE_GB", raising=False)
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Not named after its test: a folder such as `test_a_tokenizer0` is searched from beside it."""
    return tmp_path_factory.mktemp("test")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def any_number_of_threads(monkeypatch):
    """Tests get the threads that they ask for, however few CPUs this machine has."""
    monkeypatch.setattr("dunnock.backends.native.backend.usable_cpus", lambda: 1024)


@pytest.fixture(params=needs.INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Runs the test on each instruction set in turn."""
    name = needs.runnable(request.param)
    monkeypatch.setenv("DUNNOCK_ISA", name)
    return name


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with 256 tokens and a context of 160. Tests must not change it."""
    folder = tmp_path_factory.mktemp("tiny")
    models.save_random(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_reference(tiny_folder):
    return models.reference(tiny_folder)


@pytest.fixture
def tiny(tiny_folder):
    return dunnock.load(tiny_folder, "bytes", threads=2)


@pytest.fixture
def tiny_copy(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def gpt2_folder():
    return needs.hub_folder(needs.GPT2)


@pytest.fixture(scope="session")
def smollm2_folder():
    return needs.hub_folder(needs.SMOLLM2)
