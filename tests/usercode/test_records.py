"""Settings and weights that were saved in a roundabout form."""

import json
import sys

import pytest
import torch

import dunnock
from dunnock.checkpoints import open_checkpoint
from dunnock.checkpoints.literals import groups_in
from dunnock.text import open_tokenizer
from support.hobby import IDS, gpt, said

MAKE = "GPT(30, 24, 8, 2, 16)"
STACK = """
class Stack(nn.Module):
    def __init__(self, vocab_size, hidden_sizes{default}):
        super().__init__()
        self.tok = nn.Embedding(vocab_size, 8)
        pairs = zip([8, *hidden_sizes], hidden_sizes)
        self.layers = nn.Sequential(*(nn.Linear(a, b) for a, b in pairs))
        self.head = nn.Linear(hidden_sizes[-1], vocab_size)

    def forward(self, ids):
        return self.head(self.layers(self.tok(ids).cumsum(1)))
"""


@pytest.mark.parametrize("default", ["", "=(64, 64)", "=[4, 4, 4, 4, 4]"])
def test_a_size_for_each_layer_follows_from_the_shapes(hobby, default):
    hobby.make(STACK.format(default=default), "Stack(30, [12, 20, 16])")
    hobby.matching()


def test_two_settings_whose_product_was_right_by_chance(hobby):
    also = "self.p = nn.Linear(d, groups * span); self.register_buffer('f', torch.ones(span // 2))"
    source = gpt("groups=4, span=12", "30, 24, 8, 2, 16", also=also)
    hobby.make(source, "GPT(8, 6)")
    assert "groups=8, span=6" in said(hobby.matching())


@pytest.mark.parametrize(
    "use",
    [
        "self.head = nn.Linear(d, v, bias=False, dtype=cfg['dtype'])",
        "self.head.to(cfg['dtype'])",
        "self.head.to(getattr(torch, cfg['dtype']))",
    ],
)
def test_a_type_that_a_config_gives_by_name(hobby, use):
    hobby.write("model.py", gpt("cfg", "30, 24, cfg['n_heads'], 2, 16", also=use))
    hobby.write("config.json", json.dumps({"n_heads": 8, "dtype": "bfloat16"}))
    hobby.train(gpt(), MAKE)
    hobby.matching()


@pytest.mark.parametrize(
    "scale",
    [
        "{'class_path': 'model.Scale', 'init_args': {'by': 3}}",
        "{'_target_': 'model.Scale', 'by': 3}",
        "Scale(3)",
    ],
)
def test_an_argument_that_was_an_object(hobby, scale):
    source = "class Scale:\n    def __init__(self, by): self.by = by\n" + gpt(
        "scale=None, optimizer=None, eps=0.5",
        "30, 24, 8, 2, 16",
        also="assert optimizer is None; self.by = scale.by + eps",
        gives="self.head(x) * self.by",
    )
    optimizer = "{'class_path': 'torch.optim.AdamW', 'init_args': {'eps': 1e-8}}"
    recorded = f"dict(scale={scale}, optimizer={optimizer})"
    hobby.make(source, "GPT(Scale(3))", save=f"dict(model=m.state_dict(), hparams={recorded})")
    hobby.matching()


NODES = """
import sys, types
library = sys.modules["omegaconf"] = types.ModuleType("omegaconf")
class Node:
    def __init__(self, **fields): vars(self).update(fields)
Node.__module__, library.Node = "omegaconf", Node
root = Node(_parent=None, _content={})
root._content["n_heads"] = Node(_parent=root, _val=4)
root._content["betas"] = Node(_parent=root, _content=[Node(_parent=root, _val=0.9)])
loop = {}
loop["self"] = loop
"""


def test_a_config_whose_parts_point_back_to_it(hobby, monkeypatch):
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    hobby.write("model.py", gpt())
    save = "dict(model=m.state_dict(), hparams=dict(config=root, loop=loop))"
    hobby.train(gpt() + NODES, "GPT(30, 24, 4, 2, 16)", save=save)
    settings = open_checkpoint(hobby.checkpoint).settings
    assert settings == {"config": {"n_heads": 4, "betas": [0.9]}, "loop": {"self": None}}
    hobby.matching()


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_file_gives_its_weights(hobby):
    hobby.make(STACK.format(default=""), "Stack(30, [12, 20])")
    traced = torch.jit.trace(hobby.module, IDS)
    traced.save(hobby.checkpoint)
    hobby.matching()
    torch.jit.freeze(traced).save(hobby.checkpoint)
    with pytest.raises(dunnock.DunnockError, match=r"TorchScript.*state_dict"):
        hobby.open()


def test_a_python_config_may_do_sums(hobby):
    lines = "heads = 3", "width = heads * 8", "sizes = [2**3, -1]", "a = 9**9**9", "b = 1 // 0"
    hobby.write("config.py", *lines, "c = 'x' * 3")
    assert {"heads": 3, "width": 24, "sizes": [8, -1]} in groups_in(hobby.folder / "config.py")


def test_a_fault_in_the_codes_tokenizer_shows_its_line(hobby):
    encode = "encode = lambda s: [{'a': 1}[c] for c in s]\ndecode = lambda ids: 'a' * len(ids)\n"
    hobby.make(encode + gpt(), MAKE)
    with pytest.raises(dunnock.DunnockError, match=r"line \d+\n    encode = lambda"):
        open_tokenizer(hobby.open().tokenizer, 30).encode("b")


def test_an_unforeseen_fault_is_still_a_message(hobby, monkeypatch):
    hobby.make(gpt(), MAKE)
    monkeypatch.setattr("dunnock.loading.own_code.open_own_model", lambda *_: {}["odd"])
    with pytest.raises(dunnock.DunnockError, match=r"could not handle this model \(KeyError"):
        dunnock.load(hobby.checkpoint, "bytes", code=str(hobby.folder / "model.py"))
