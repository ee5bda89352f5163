"""Code and settings as people save them. The project's folder has a space and an accent."""

import json
import textwrap

import numpy as np
import pytest

import dunnock
from dunnock import DunnockError
from dunnock.tools.functions import load_function
from dunnock.usercode.python_files import split_code
from support.hobby import IDS, IMPORTS, gpt, said

MAKE = "GPT(30, 24, 3, 2, 16)"
CLEAN = {"a mark and CRLF": lambda text: text.strip().replace("\n", "\r\n").encode("utf-8-sig")}
CODED = {"a coding line": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1")}
WRONG = {name: lambda text, name=name: text.encode(name) for name in ("utf-16", "latin-1")}
CONFIGS = {
    "hparams.json": json.dumps({"name": "modèle", "n_heads": 3}, indent=1, ensure_ascii=False),
    "config.yaml": "name: modèle\nn_heads: 3\n",
    "config.toml": 'name = "modèle"\nn_heads = 3\n',
    "config.py": 'name = "modèle"\nn_heads = 3\n',
}
FUNCTION = "def f():\n    return 'é'\n"


def saved(path, text, form):
    path.write_bytes((CLEAN | CODED | WRONG)[form](text))
    return path


@pytest.mark.parametrize("form", CLEAN | CODED)
def test_a_model_and_what_it_imports(hobby, form):
    """Capture reads the assertion's line, to know that it steers nothing."""
    hobby.train(gpt(), MAKE)
    source = gpt().replace(
        "        x = self.b", "        assert ids.max() < MOST\n        x = self.b"
    )
    saved(hobby.folder / "limits.py", "MOST = ord('é')\nassert MOST == 233\n", form)
    code = saved(hobby.folder / "mon modèle.py", f"{IMPORTS}from limits import MOST{source}", form)
    model = dunnock.load(
        hobby.checkpoint, "bytes", code=f"{code}:GPT", settings={"n_heads": 3}, backend="native"
    )
    np.testing.assert_allclose(model.logits(IDS[0].tolist())[:, :30], hobby.expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "form"), [*((name, *CLEAN) for name in CONFIGS), ("config.py", *CODED)]
)
def test_a_config(hobby, name, form):
    hobby.make(gpt(), MAKE)
    saved(hobby.folder / name, CONFIGS[name], form)
    hobby.matching()


@pytest.mark.parametrize("form", CLEAN | CODED)
def test_a_function(hobby, form):
    assert load_function(saved(hobby.folder / "à moi.py", FUNCTION, form), "f")() == "é"


@pytest.mark.parametrize("form", WRONG)
def test_another_encoding_is_named(hobby, form):
    hobby.make(gpt(), MAKE)
    for name, text in CONFIGS.items():
        saved(hobby.folder / name, text, form)
    notes = said(hobby.open())
    for name in CONFIGS:
        assert f"{name} cannot be read, so no setting was taken from it: it is not UTF-8" in notes
    with pytest.raises(DunnockError, match=r"model\.py is not UTF-8"):
        hobby.open(saved(hobby.folder / "model.py", f"{IMPORTS}# é{gpt()}", form))
    with pytest.raises(DunnockError, match=r"mine\.py is not UTF-8"):
        load_function(saved(hobby.folder / "mine.py", FUNCTION, form), "f")


def test_yaml_numbers_with_an_exponent(hobby):
    source = gpt(
        "norm_eps, base=1",
        "30, 24, 3, 2, 16",
        also="self.eps, self.base = norm_eps, base",
        gives="self.head(x) * self.eps * self.base",
    )
    hobby.make(source, "GPT(1e-3, 2000)")
    hobby.write("config.yaml", "norm_eps: 1e-3\nbase: 2e3")
    hobby.matching()


@pytest.mark.parametrize(
    ("code", "place", "entry"),
    [
        (r"C:\proj\model.py:Net", r"C:\proj\model.py", "Net"),
        (r"C:\proj\model.py", r"C:\proj\model.py", None),
        ("C:model.py", "C:model.py", None),
        (r"\\host\my share\model.py:Net.small", r"\\host\my share\model.py", "Net.small"),
        ("runs/12:30/model.py", "runs/12:30/model.py", None),
        ("package.module:load", "package.module", "load"),
    ],
)
def test_a_path_may_have_colons(code, place, entry):
    assert split_code(code) == (place, entry)


@pytest.mark.parametrize("name", ["gpt-v1.2.py", "code.py"])
def test_an_adapter_for_a_file_that_python_cannot_import(hobby, name):
    hobby.write(name, gpt())
    hobby.train(gpt(), MAKE)
    with pytest.raises(DunnockError, match=f"rename {name} to my_model.py") as caught:
        hobby.open(name, n_heads=3, n_layers=1)
    (hobby.folder / name).rename(hobby.folder / "my_model.py")
    adapter = textwrap.dedent(str(caught.value).split("\n\n", 1)[1])
    hobby.write("adapter.py", adapter.replace("n_layers=1", "n_layers=2"))
    hobby.matching("adapter.py:load")
