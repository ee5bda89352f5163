"""What is the user's own code, and what is a library, wherever it is installed."""

import sys

import pytest

from dunnock import DunnockError
from support.hobby import gpt

MAKE = "GPT(30, 24, 8, 2, 16)"
REGISTRY = """
import builtins
builtins.trainer_imports.append(__name__)
from trainer_kit.devices import DEVICES
assert len(DEVICES) == 2
"""


@pytest.fixture
def imports(monkeypatch):
    monkeypatch.setattr("builtins.trainer_imports", names := [], raising=False)
    yield names
    for name in ("trainer_kit", "trainer_kit.devices"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("how", ["target", "target in the project", "source"])
def test_a_library_is_imported_once_and_unchanged(hobby, tmp_path, monkeypatch, imports, how):
    folder = hobby.folder if how == "target in the project" else tmp_path / "libraries"
    (package := folder / "trainer_kit").mkdir(parents=True)
    (package / "__init__.py").write_text(REGISTRY)
    (package / "devices.py").write_text("DEVICES = {'cpu', 'cuda'}")
    if how != "source":
        (folder / "trainer_kit-1.dist-info").mkdir()
        (folder / "trainer_kit-1.dist-info/RECORD").write_text("trainer_kit/__init__.py,,\n")
    if folder != hobby.folder:
        (hobby.folder / "trainer_kit").mkdir()  # for its logs
    monkeypatch.syspath_prepend(folder)
    hobby.write("model.py", "import trainer_kit", gpt())
    hobby.train(gpt(), MAKE)
    for _ in range(2):
        assert (package / "devices.py" in hobby.matching().sources) == (how == "source")
    assert imports == ["trainer_kit"]


def test_the_projects_own_package_may_be_on_the_path(hobby, monkeypatch):
    hobby.write("src/own_kit/__init__.py", "def placed(x): return x.cuda()")
    hobby.write("model.py", "from own_kit import placed", gpt(gives="placed(self.head(x))"))
    monkeypatch.syspath_prepend(hobby.folder / "src")
    hobby.train(gpt(), MAKE)
    hobby.matching()
    assert "own_kit" not in sys.modules


def test_a_folder_may_hold_a_file_of_its_own_name(hobby):
    hobby.write("models/net/net.py", "def same(x): return x")
    hobby.write("models/net/model.py", "from .net import same", gpt(gives="same(self.head(x))"))
    hobby.train(gpt(), MAKE)
    hobby.matching("models/net/model.py")
    assert "net" not in sys.modules


def test_a_model_that_a_script_puts_together_leads_to_an_adapter(hobby):
    layer = "class Doubled(nn.Linear):\n    def forward(self, x): return 2 * super().forward(x)\n"
    make = "nn.Sequential(nn.Embedding(30, 8), Doubled(8, 30))"
    hobby.make(f"{layer}if __name__ == '__main__':\n    model = {make}", make)
    with pytest.raises(DunnockError, match=r"(?s)nor any other.*line \d+ of model.py") as caught:
        hobby.open()
    adapter = str(caught.value).partition("\n\n")[2]
    hobby.write("adapter.py", adapter.replace("...", make))
    hobby.matching("adapter.py:load")


@pytest.mark.parametrize(
    "head",
    [
        "@torch.jit.script",
        "@torch.compile(mode='max-autotune')",
        "from torch.jit import script\n@script",
        "from torch import jit as j\n@j.script",
        "import torch as th\n@th.compile",
    ],
)
def test_compiled_code_runs_as_plain_python(hobby, head):
    body = gpt(gives="same(self.head(x))", also="self.head.compile(); self.same = same")
    hobby.write("model.py", f"{head}\ndef same(x):\n    return x\n", body)
    hobby.train(gpt(), MAKE)
    module = hobby.matching().module
    assert module.same.__code__.co_name == "same"
    assert module.head._compiled_call_impl is None
