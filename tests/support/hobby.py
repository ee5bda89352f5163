"""Small projects as people write them, each with the logits that plain Python gets from it."""

import sys
import textwrap
import types

import torch

from dunnock.usercode.opening import open_model

IDS = torch.tensor([[5, 9, 2, 17, 11, 3, 8, 20, 14]])
IMPORTS = """
import math
from dataclasses import dataclass, field
import torch
import torch.nn as nn
import torch.nn.functional as F
"""
BLOCK = """
class Block(nn.Module):
    def __init__(self, d, h, inner=None, bias=True):
        super().__init__()
        assert d % h == 0
        self.h, self.qkv = h, nn.Linear(d, 3 * d, bias=bias)
        inner = inner or 2 * d
        self.mlp = nn.Sequential(nn.Linear(d, inner), nn.GELU(), nn.Linear(inner, d))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.h, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)
"""


def gpt(
    signature="vocab_size, d_model=64, n_heads=8, n_layers=6, max_len=128",
    sizes="vocab_size, d_model, n_heads, n_layers, max_len",
    block="",
    takes="ids",
    gives="self.head(x)",
    also="",
):
    """A model's source. `sizes` are its vocabulary, width, heads, layers and context."""
    return f"""{BLOCK}
class GPT(nn.Module):
    def __init__(self, {signature}):
        super().__init__()
        v, d, h, n, t = {sizes}
        self.tok, self.pos = nn.Embedding(v, d), nn.Embedding(t, d)
        self.blocks = nn.Sequential(*(Block(d, h, {block}) for _ in range(n)))
        self.head = nn.Linear(d, v, bias=False)
        {also}

    def forward(self, {takes}):
        x = self.blocks(self.tok(ids) + self.pos(torch.arange(ids.size(1))))
        return {gives}
"""


class Hobby:
    def __init__(self, folder):
        self.folder = folder
        self.checkpoint = folder / "model.pt"

    def write(self, name, *parts):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        head = IMPORTS if name.endswith(".py") else ""
        path.write_text(head + "\n".join(map(textwrap.dedent, parts)), encoding="utf-8")

    def train(self, source, make, save="m.state_dict()", logits="m(ids)[0]"):
        """Builds `make` as `m`, with random weights, and saves `save`."""
        module = sys.modules["train"] = types.ModuleType("train")
        names = vars(module)
        try:
            exec(IMPORTS + textwrap.dedent(source), names)
            torch.manual_seed(0)
            self.module = names["m"] = eval(make, names).eval()
            self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            torch.save(eval(save, names), self.checkpoint)
            with torch.no_grad():
                self.expected = eval(logits, names | {"ids": IDS})
        finally:
            del sys.modules["train"]

    def make(self, source, make, **how):
        self.write("model.py", source)
        self.train(source, make, **how)

    def open(self, code="model.py", **settings):
        return open_model(self.checkpoint, code=str(self.folder / code), settings=settings)

    def matching(self, code="model.py", **settings):
        model = self.open(code, **settings)
        with torch.inference_mode():
            expected = self.expected if model.all_positions else self.expected[-1:]
            torch.testing.assert_close(model.logits(IDS), expected, atol=1e-5, rtol=1e-5)
        return model


def said(model):
    return "\n".join(model.assumptions)
