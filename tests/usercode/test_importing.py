"""Files that would not import as they are."""

import sys

import pytest
import torch

from dunnock import DunnockError
from dunnock.text import open_tokenizer
from dunnock.usercode.guard import user_code
from dunnock.usercode.opening import open_model
from support.hobby import BLOCK, IDS, gpt, said

MAKE = "GPT(30, 24, 8, 2, 16)"
LETTERS = "abcdefghijklmnopqrstuvwxyz .,!"
LECTURE = f"""
n_embd, n_layer = 64, 2
n_head = 8
block_size = 16
device = "cuda"
torch.set_default_dtype(torch.float64)
print("starting")
with open("input.txt") as f:
    text = f.read()
chars = sorted(set(text))
vocab_size = len(chars)
stoi = {{c: i for i, c in enumerate(chars)}}
encode = lambda s: [stoi[c] for c in s]
decode = lambda ids: "".join(chars[i] for i in ids)
data = torch.tensor(encode(text))
{gpt("", "vocab_size, n_embd, n_head, n_layer, block_size", gives="self.head(x).to(device)")}
model = GPT().cuda()
opt = torch.optim.AdamW(model.parameters())
for i in range(10**9):
    model(data[None, :8]).sum().backward()
    opt.step()
torch.save(model.state_dict(), __file__ + ".saved")
while True:
    print(input("> "))
"""


@pytest.mark.parametrize("has_data", [True, False])
def test_a_script_gives_only_its_definitions(hobby, capsys, has_data):
    hobby.write("model.py", LECTURE)
    hobby.train(gpt(), MAKE)
    if has_data:
        hobby.write("input.txt", LETTERS)
    model = hobby.matching()
    assert "model.py would train when imported (line" in said(model)
    assert not (hobby.folder / "model.py.saved").exists()
    assert capsys.readouterr().out == ""
    assert torch.get_default_dtype() == torch.float32
    if has_data:
        assert model.tokenizer.encode("a b") == [4, 0, 5]
        assert model.tokenizer.decode([4, 0, 5]) == "a b"
        assert hobby.folder / "input.txt" in model.sources
    else:
        assert model.tokenizer is None


@pytest.mark.parametrize(
    "script",
    [
        "name = input('Who? ')",
        "import helper\nhelper.go(GPT)",
        "import sys\nn = int(sys.argv[1])",
        "import os\nrank = os.environ['NO_SUCH_RANK']",
        "assert torch.cuda.device_count() > 99, 'need a GPU'",
    ],
)
def test_other_things_that_scripts_do(hobby, script):
    hobby.write(
        "helper.py", "def go(kind):\n    while True:\n        kind(9)(torch.ones(1, 1).long())"
    )
    hobby.write("model.py", gpt(), script)
    hobby.train(gpt(), MAKE)
    assert "model.py" in said(hobby.matching())


def test_prints_go_to_standard_error(hobby, capsys):
    hobby.make(
        "print('one')\n" + gpt(also="print('two')", gives="print('3') or self.head(x)"), MAKE
    )
    capsys.readouterr()
    hobby.matching()
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("one") == printed.err.count("two") == 1


def test_libraries_that_only_training_uses(hobby):
    header = """
    import no_such_logger, os
    from no_such_data.sets import load, Base
    from no_such_types import Float
    try:
        import no_such_kernel
        FAST = True
    except ImportError:
        FAST = False
    class Data(Base): pass
    def loss(x: Float[torch.Tensor, "b t"] | None): pass
    """
    hobby.write("model.py", header, gpt(also="assert not FAST and os.sep"))
    hobby.train(gpt(), MAKE)
    hobby.matching()


@pytest.mark.parametrize("use", [{"also": "Scan(d)"}, {"gives": "Scan(x)"}])
def test_a_library_that_the_model_needs_is_named(hobby, use):
    hobby.write("model.py", "from no_such_ssm.ops import Scan", gpt(**use))
    hobby.train(gpt(), MAKE)
    with pytest.raises(DunnockError, match="pip install no_such_ssm"):
        hobby.open()


@pytest.mark.parametrize(
    ("line", "marked"),
    [
        ("from .layers import Block", True),
        ("from .layers import Block", False),
        ("from ..net.layers import *", False),
        ("from src.lm.net.layers import Block", True),
        ("from lm.net.layers import Block", False),
        ("from layers import Block", True),
    ],
)
def test_packages(hobby, line, marked):
    hobby.write("src/lm/net/layers.py", BLOCK)
    hobby.write("src/lm/net/gpt.py", line, gpt().replace(BLOCK, ""))
    for folder in ("src/lm", "src/lm/net") if marked else ():
        hobby.write(f"{folder}/__init__.py")
    hobby.train(gpt(), MAKE)
    assert hobby.folder / "src/lm/net/layers.py" in hobby.matching("src/lm/net/gpt.py").sources


def test_a_module_by_its_name(hobby, monkeypatch):
    hobby.write("lm/gpt.py", gpt())
    hobby.train(gpt(), MAKE)
    monkeypatch.chdir(hobby.folder)
    assert open_model(hobby.checkpoint, code="lm.gpt:GPT", settings={}).name == "GPT"
    with pytest.raises(DunnockError, match=r"lm\.gtp"):
        open_model(hobby.checkpoint, code="lm.gtp:GPT", settings={})


def test_two_projects_with_the_same_file_names(hobby):
    before, models = list(sys.path), []
    for number in (1, 2):
        hobby.write(f"p{number}/config.py", f"SCALE = {number}")
        late = "self.head(x) * __import__('config').SCALE * SCALE"
        hobby.write(f"p{number}/model.py", "from config import *", gpt(gives=late))
        hobby.train(gpt(), MAKE)
        models.append(hobby.open(f"p{number}/model.py"))
    torch.testing.assert_close(4 * models[0].logits(IDS), models[1].logits(IDS))
    assert sys.path == before
    assert not {"config", "model"} & sys.modules.keys()


def test_code_for_a_gpu(hobby):
    source = gpt(
        also="self.one = torch.ones(1, device='cuda:0', dtype=torch.bfloat16); self.to('cuda')",
        gives="self.head(x.half().cuda()) * self.one if x.device.type != 'cuda' else None",
    )
    decorated = "    @torch.compile(dynamic=True)\n    @torch.autocast('cuda')\n    def forward"
    hobby.write("model.py", source.replace("    def forward", decorated))
    hobby.train(gpt(), MAKE)
    hobby.matching()


def test_a_file_as_windows_saves_it(hobby):
    hobby.make(gpt(), MAKE)
    text = (hobby.folder / "model.py").read_text()
    (hobby.folder / "my model-v1.2.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    hobby.matching("my model-v1.2.py")


@pytest.mark.parametrize(
    "source",
    ["x = 1 / 0\n" + gpt(), gpt(also="1 / 0"), gpt(gives="1 / 0"), "def f(:  1 / 0\n"],
    ids=["import", "constructor", "forward", "syntax"],
)
def test_an_exception_shows_the_users_line(hobby, source):
    hobby.write("model.py", source)
    hobby.train(gpt(), MAKE)
    lines = (hobby.folder / "model.py").read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "1 / 0" in line)
    with pytest.raises(DunnockError, match=rf"model\.py, line {number}\n    .*1 / 0"):
        hobby.open()


@pytest.mark.parametrize(
    ("line", "shown"), [("exit('no GPU')", "no GPU"), ("input()", "calls input")]
)
def test_a_constructor_that_leaves_or_prompts(hobby, line, shown):
    """Three heads do not divide the default width, but that is not the error to show."""
    hobby.write("model.py", "from sys import exit", gpt(also=line))
    hobby.train(gpt(), "GPT(30, 24, 3, 2, 16)")
    with pytest.raises(DunnockError, match=rf"(?s){shown}.*model\.py, line.*built with n_heads=3"):
        hobby.open(n_heads=3)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), DunnockError("as it is")])
def test_what_passes_through(error):
    with pytest.raises(type(error)) as caught, user_code():
        raise error
    assert caught.value is error


def test_an_adapter_that_loads_the_weights_and_brings_a_tokenizer(hobby):
    hobby.make(gpt(), "GPT(30, 24, 3, 2, 16)", save="[m.state_dict()]")
    hobby.write(
        "adapter.py",
        """
        from model import GPT
        class Letters:
            def encode(self, text): return [1]
            def decode(self, ids): return "a"
        def load(checkpoint, heads):
            model = GPT(30, 24, heads, 2, 16)
            model.load_state_dict(torch.load(checkpoint)[0])
            return model, Letters()
        """,
    )
    model = hobby.matching("adapter.py:load", heads=3)
    assert model.tokenizer.decode([1]) == "a"
    assert {each.name for each in model.sources} == {"adapter.py", "model.py"}
    with pytest.raises(DunnockError, match="--set heads=N"):
        hobby.open("adapter.py:load")


@pytest.mark.parametrize("loads", [True, False])
def test_an_adapter_that_forgets_the_weights(hobby, loads):
    hobby.make(gpt(), MAKE)
    body = "m.load_state_dict(torch.load(checkpoint))" if loads else "pass"
    hobby.write(
        "a.py", f"from model import GPT\ndef load(checkpoint): m = {MAKE}; {body}; return m"
    )
    assert ("does not hold the weights" in said(hobby.open("a.py:load"))) != loads


def test_a_tokenizer_is_user_code_too(hobby, capsys):
    hobby.make(gpt(), MAKE)
    adapter = f"""
    from model import GPT
    class Letters:
        def encode(self, text): return 1 / 0
        def decode(self, ids): return print("decoding") or "ba"[ids[0]]
    def load(): return {MAKE}, Letters()
    """
    hobby.write("adapter.py", adapter)
    tokenizer = hobby.open("adapter.py:load").tokenizer
    assert tokenizer.decode([1]) == "a"
    assert capsys.readouterr() == ("", "decoding\n")
    assert open_tokenizer(tokenizer, 30).size == 2
    with pytest.raises(DunnockError, match=r"adapter\.py, line \d+\n.*1 / 0"):
        tokenizer.encode("a")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("absent.py", "There is no file"),
        ("model.pt", "takes a Python file"),
        ("other.py", "defines no torch.nn.Module"),
        ("other.py:load", "load gave a str"),
        ("other.py:math", "neither a torch.nn.Module nor a function"),
    ],
)
def test_bad_code(hobby, code, message):
    hobby.make(gpt(), MAKE)
    hobby.write("other.py", "def load():\n    return 'model'")
    with pytest.raises(DunnockError, match=message):
        hobby.open(code)
